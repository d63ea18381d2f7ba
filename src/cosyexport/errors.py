"""The errors that a user can cause. Each message names the cause and the remedy."""


def install_advice(extra: str) -> str:
    """How to get an extra. It names the project by its folder: on a package index, the name is not ours."""
    return f"Install the extra `{extra}`: run `pip install '.[{extra}]'` in your clone of cosyexport."


class CosyExportError(Exception):
    """Something the user must fix. The command line prints it and exits with `exit_status`."""

    exit_status = 2


class ParityError(CosyExportError):
    """An artifact does not compute what the reference computes."""

    exit_status = 1


class BusyError(CosyExportError):
    """The queue is full: the same request may succeed later."""


class SynthesisError(CosyExportError):
    """A valid request failed while it ran."""


class MachineError(SynthesisError):
    """Memory ran out, or a library would not start. That says nothing of the bundle, so no verdict is recorded."""


class CutOffWarning(UserWarning):
    """The talker reached its limit before it had finished: the speech is there, but may end early."""
