"""Ray nodes on loopback, one for each count of GPUs given, while standard input is open. Prints their address."""

import sys

import ray
from ray._private.node import Node
from ray.cluster_utils import Cluster

# A count of TPUs keeps Ray from looking for them, which can ask a cloud's metadata service.
NODE = {"resources": {"TPU": 0}, "object_store_memory": 100 << 20}
NODE |= {"node_ip_address": "127.0.0.1", "include_dashboard": False, "include_log_monitor": False}

# Even with the dashboard and usage statistics off, this process asks metadata services where it is, and reports home.
assert Node.start_api_server
Node.start_api_server = lambda *_, **__: None

cluster = Cluster()
try:
    for gpus in map(int, sys.argv[1:]):
        cluster.add_node(**NODE, num_cpus=gpus, num_gpus=gpus)
    print(cluster.address, flush=True)
    sys.stdin.read()
finally:
    ray.shutdown()
    cluster.shutdown()
