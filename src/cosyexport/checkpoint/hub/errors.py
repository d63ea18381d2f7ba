"""Failures of the Hugging Face Hub as clear errors, and retries for those that pass."""

from __future__ import annotations

import errno
import json
import logging
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from huggingface_hub import constants, utils

from cosyexport.errors import CosyExportError
from cosyexport.progress import log

T = TypeVar("T")

# The longest silence of the Hub that is put up with, whatever the environment asks of the client.
TIMEOUTS_S = {"HF_HUB_ETAG_TIMEOUT": 10, "HF_HUB_DOWNLOAD_TIMEOUT": 15}
RETRY_WAITS_S = (0.5, 2.0)
LONGEST_WAIT_S = 30.0  # where the Hub asks for more, the user is told how long
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
SECRETS = re.compile(r"hf_[A-Za-z0-9]{8,}|Bearer\s+\S+|(?<=://)[^/@\s]+@|\?\S+=\S+")
LOG_IN = "Check the name, and log in with `hf auth login` or set HF_TOKEN"
RETRY = "Check the network, any proxy and HF_ENDPOINT, then run the command again."
WITHOUT_XET = "If it fails again, set HF_HUB_DISABLE_XET=1."
WRITABLE = "Check that HF_HOME and the output can be written, then try again."

# Errors are told by the names of their classes: huggingface_hub 1 raises those of httpx, and 2 those of httpx2.
# The first match wins.
REFUSALS = {
    "HFValidationError": "that is not a valid repository id. Write it as owner/name.",
    "GatedRepoError": "the repository is gated. Accept its terms on the Hub, and log in with `hf auth login`.",
    "RevisionNotFoundError": "the Hub has no such revision. Give a branch, tag or commit of the repository.",
    "RemoteEntryNotFoundError": "the repository has no such file. Check the name and the revision.",
    "LocalTokenNotFoundError": "no access token was found. Log in with `hf auth login`, or set HF_TOKEN.",
    "LocalProtocolError": "the request is malformed. Check HF_TOKEN for stray characters.",
    "UnsupportedProtocol": "the Hub's address is not a URL. Start HF_ENDPOINT with https://.",
    "InvalidURL": "the Hub's address is not a URL. Correct HF_ENDPOINT.",
    "FileMetadataError": f"the server does not answer as a Hub does. {RETRY}",
    "TooManyRedirects": f"the server redirects without end. {RETRY}",
}
BY_STATUS = {
    401: f"the repository does not exist or is private, or the token is not valid (HTTP 401). {LOG_IN}.",
    403: f"the Hub refused access (HTTP 403). {LOG_IN} to a token with the right permission.",
    404: f"the repository was not found (HTTP 404). {LOG_IN} if it is private.",
}
OUTAGES = {
    "OfflineModeIsEnabled": "HF_HUB_OFFLINE is set. Unset it to reach the Hub.",
    "TimeoutException": f"the Hub timed out. {RETRY}",
    "TimeoutError": f"the Hub timed out. {RETRY}",
    "ConnectError": f"the Hub cannot be reached. {RETRY}",
    "TransportError": f"the connection to the Hub was cut. {RETRY}",
    "ConnectionError": f"the connection to the Hub was cut. {RETRY}",
    "DecodingError": f"the Hub's answer arrived damaged. {RETRY}",
}
SHORT_DOWNLOAD = "Consistency check failed"
XET_FAILURE = re.compile(r"CAS (service|client) error|(Data processing|File reconstruction|Task) error", re.IGNORECASE)


class HubUnreachableError(CosyExportError):
    """The Hub gave no answer, as opposed to refusing."""


@contextmanager
def hub_errors(repo: str, doing: str) -> Iterator[None]:
    """Report a failure as "Cannot {doing} {repo}: cause. Remedy.", where `doing` is a verb such as "download".

    Inside, the client's download timeouts are at most `TIMEOUTS_S`.
    """
    try:
        with ExitStack() as settings, redacted_logs("huggingface_hub"):
            for name, seconds in TIMEOUTS_S.items():  # these override the timeouts that the client is passed
                settings.callback(setattr, constants, name, getattr(constants, name))
                setattr(constants, name, min(getattr(constants, name), seconds))
            if not (sys.stderr.isatty() or utils.are_progress_bars_disabled()):  # it draws upload bars even in a file
                settings.callback(utils.enable_progress_bars)
                utils.disable_progress_bars()
            yield
    except CosyExportError:
        raise
    except Exception as error:
        if (ours := _translated(error)) is None:
            raise
        # Not chained: the client's own message may quote a signed URL or a header.
        raise type(ours)(f"Cannot {doing} {repo}: {ours}") from None


@contextmanager
def redacted_logs(library: str) -> Iterator[None]:
    """A client's own warnings quote the signed URLs that it retries."""

    def redact(record: logging.LogRecord) -> bool:
        record.msg = redacted(record.getMessage())
        record.args = ()
        return True

    with ExitStack() as filters:
        for handler in logging.getLogger(library).handlers:
            handler.addFilter(redact)
            filters.callback(handler.removeFilter, redact)
        yield


def with_retries(call: Callable[[], T], *, within_s: float = math.inf) -> T:
    """Call again, a few times, after a failure that may pass and came `within_s`. Use it inside `hub_errors`.

    The client retries neither a look-up nor a commit.
    """
    start = time.monotonic()
    for wait in RETRY_WAITS_S:
        try:
            return call()
        except Exception as error:
            wait = max(wait, _asked_wait_s(error))
            may_pass = isinstance(_translated(error), HubUnreachableError) and not constants.HF_HUB_OFFLINE
            if not may_pass or wait > LONGEST_WAIT_S or time.monotonic() - start > within_s:
                raise
        log.info("The Hub did not answer properly; trying again in %g s", wait)
        time.sleep(wait)
    return call()


def _translated(error: BaseException) -> CosyExportError | None:
    """The cause and the remedy, as a `HubUnreachableError` if the Hub did not refuse. None for a bug."""
    codes = {getattr(cause, "errno", None) for cause in _causes(error)}
    if codes & {errno.ENOSPC, errno.EDQUOT} or "No space left on device" in str(error):
        return CosyExportError("the disk is full. Free some space, or point HF_HOME or the output at a larger disk.")
    if known := _by_class(error, REFUSALS):
        return CosyExportError(known)
    if (response := _response(error)) is not None:
        kind = HubUnreachableError if response.status_code in TRANSIENT_STATUSES else CosyExportError
        return kind(_explain_status(response.status_code, error))
    if known := _by_class(error, OUTAGES):
        return HubUnreachableError(known)
    if XET_FAILURE.search(str(error)):
        return HubUnreachableError(f"the Hub's Xet storage failed. {RETRY} {WITHOUT_XET}")
    if SHORT_DOWNLOAD in str(error):
        return HubUnreachableError(f"the transfer was cut short. {RETRY}")
    if isinstance(error, UnicodeEncodeError) and str(error.object).startswith("Bearer "):
        return CosyExportError(REFUSALS["LocalProtocolError"])
    if isinstance(error, json.JSONDecodeError):
        return CosyExportError(REFUSALS["FileMetadataError"])
    if isinstance(error, OSError):
        return CosyExportError(f"{redacted(str(error))}. {WRITABLE}")
    return None


def _explain_status(status: int, error: BaseException) -> str:
    if status in BY_STATUS:
        return BY_STATUS[status]
    if status == 429:
        wait = f"{seconds} seconds" if (seconds := _asked_wait_s(error)) else "a few minutes"
        return f"the Hub is limiting requests (HTTP 429). Wait {wait}, or log in for a higher limit."
    if status >= 500:
        return f"the Hub is down or failing (HTTP {status}). Try again later."
    reason = redacted(str(getattr(error, "server_message", None) or "no reason given"))
    return f"the Hub rejected the request (HTTP {status}: {reason}). Correct that, then try again."


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _by_class(error: BaseException, table: dict[str, str]) -> str | None:
    names = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    return next((text for name, text in table.items() if name in names), None)


def _response(error: BaseException) -> Any:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)


def _asked_wait_s(error: BaseException) -> int:
    """As in the client, a used-up `RateLimit` wins over `Retry-After`."""
    if (response := _response(error)) is None:
        return 0
    limit = utils.parse_ratelimit_headers(response.headers)
    if response.status_code == 429 and limit and limit.remaining == 0:
        return limit.reset_in_seconds
    seconds = response.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0


def redacted(text: str) -> str:
    if token := utils.get_token():
        text = text.replace(token, "***")
    return " ".join(SECRETS.sub("***", text).split()).rstrip(".")
