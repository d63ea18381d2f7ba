import pytest
from fake_gpu import FakeGpu
from faulty import copy_of, ready

from cosyexport.artifacts.kinds import graph


@pytest.fixture(scope="module")
def few_trials():
    """The graphs' own checks are tested elsewhere."""
    trials = graph.graph_trials

    def few(*arguments):
        return (trial for trial in trials(*arguments[:4]) if trial.name in ("odd length", "unequal pasts"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph, "graph_trials", few)
        yield


@pytest.fixture(scope="module")
def verified(fp16_bundle, tmp_path_factory, few_trials):
    contents = copy_of(fp16_bundle, tmp_path_factory.mktemp("verified") / "bundle")
    ready(contents, gpu := FakeGpu())
    assert len(gpu.built) == len(contents.specs) >= 6
    return contents
