"""Runs a command until standard input ends, and then stops it with all that it started. Keep it to Python 3.10.

    python supervisor.py COMMAND...

The kernel closes a process's pipes however it dies, so the command cannot outlive whoever holds the other end.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys

GRACE_SECONDS = 10
POLL_SECONDS = 0.1


def supervise(command: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        while child.poll() is None and not select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
            pass
    finally:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(child.pid, signal.SIGTERM)
            child.wait(GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    return child.wait()


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1:]))
