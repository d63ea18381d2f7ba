"""Status lines and progress bars. Both go to standard error, and only once the `cosyexport` logger is at INFO."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

log = logging.getLogger("cosyexport")


class _BetweenBars(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.bars = True

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


_handler = _BetweenBars()


def show_progress(bars: bool = True, level: int = logging.INFO) -> None:
    """For the command line. Processes that share a terminal leave the bars out."""
    _handler.bars = bars
    log.addHandler(_handler)
    log.setLevel(level)


@contextmanager
def step(doing: str) -> Iterator[None]:
    """Announce a long step, and say how long it took."""
    log.info("%s ...", doing)
    start = time.perf_counter()
    yield
    log.info("%s: done in %.1f s", doing, time.perf_counter() - start)


def bar(items: Iterable[Any] | None, label: str, **options: Any) -> tqdm[Any]:
    shown = _handler.bars and log.isEnabledFor(logging.INFO)
    # None leaves the bar out where standard error is no terminal, such as a log file.
    return tqdm(items, desc=label, disable=None if shown else True, leave=False, mininterval=0.5, **options)
