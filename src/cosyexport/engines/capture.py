"""Keep alive what a CUDA graph's kernels point into, for as long as the graph can be launched."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_retained: ContextVar[list[object] | None] = ContextVar("retained", default=None)


@contextmanager
def retaining() -> Iterator[list[object]]:
    """Around a capture. Whoever keeps the graph must keep the list too."""
    objects: list[object] = []
    token = _retained.set(objects)
    try:
        yield objects
    finally:
        _retained.reset(token)


def retain(*objects: object) -> None:
    """Hand these to the capture that is under way on this thread, if there is one."""
    if (retained := _retained.get()) is not None:
        retained.extend(objects)
