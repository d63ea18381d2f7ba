"""Put one folder in another's place, so that a kill at any moment leaves one of them whole.

Python has no binding of `renameat2`, and network file systems lack the call.
"""

from __future__ import annotations

import ctypes
import errno
import os
import sys
from contextlib import suppress
from pathlib import Path

from cosyexport.bundle.locks import abandoned

AT_FDCWD = -100
RENAME_EXCHANGE = 2
PREVIOUS = "previous"


def staging_prefix(destination: Path) -> str:
    return f".{destination.name}.cosyexport-"


def exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step. False where the system or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None) if sys.platform == "linux" else None
    if renameat2 is None:
        return False
    if renameat2(AT_FDCWD, os.fsencode(first), AT_FDCWD, os.fsencode(second), RENAME_EXCHANGE) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM):
        return False
    raise OSError(code, os.strerror(code), str(second))


def swap_in(staged: Path, destination: Path) -> None:
    """Afterwards the old folder lies in `staged`'s work folder."""
    if exchange(staged, destination):
        return
    previous = staged.with_name(PREVIOUS)
    try:
        destination.rename(previous)
        staged.rename(destination)
    finally:
        if not destination.exists():
            previous.rename(destination)


def restore_previous(destination: Path) -> None:
    """Undo a swap that was killed between its two renames."""
    if not destination.exists():
        with suppress(OSError):
            for work in abandoned(destination.parent, staging_prefix(destination)):
                if (work / PREVIOUS).is_dir():
                    (work / PREVIOUS).rename(destination)
