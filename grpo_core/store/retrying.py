"""Which failures of a file system are transient, and trying again until they pass."""

import errno
import logging
import time
from collections.abc import Callable
from typing import TypeVar

from tenacity import RetryCallState, stop_before_delay

from grpo_core.common.errors import GrpoError, StorageError
from grpo_core.common.retries import RetryPolicy

T = TypeVar("T")

logger = logging.getLogger("grpo")

_RETRIES = RetryPolicy.doubling(0.25, 15.0)
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LASTING = (errno.EROFS, errno.ENAMETOOLONG, errno.ENOTSUP, errno.EXDEV, errno.ENOSYS, errno.EMSGSIZE)
_ANSWERS = (FileNotFoundError, FileExistsError, GrpoError)  # for the caller to act on
_NOT_ABOUT_A_FILE = ("NoSuchBucket", "NoSuchUpload")  # s3fs raises FileNotFoundError for these too
_REFUSALS = (PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError)
_BUGS = (TypeError, ValueError, LookupError, AttributeError)


def with_retries(action: Callable[[], T], doing: str, patience_seconds: float) -> T:
    """Each store's client has exceptions of its own, so whatever is not known to last is taken to pass."""

    def warn(state: RetryCallState) -> None:
        if state.attempt_number == 3 and state.outcome:  # a single hiccup is not worth a line
            error = state.outcome.exception()
            logger.warning("Could not %s (%s). Trying for up to %g s.", doing, error, patience_seconds)

    started, stop = time.monotonic(), stop_before_delay(patience_seconds)
    try:
        return _RETRIES.call(action, _is_transient, stop=stop, before_sleep=warn)
    except Exception as error:
        if _is_answer(error):
            raise
        if _is_lasting(error):
            raise lasting_failure(error, doing) from error
        waited = time.monotonic() - started
        raise StorageError(
            f"Could not {doing}, after trying for {waited:.0f} s: {error}. Nothing stored is harmed."
        ) from error


def _is_transient(error: BaseException) -> bool:
    return not _is_answer(error) and not _is_lasting(error)


def _is_answer(error: BaseException) -> bool:
    return isinstance(error, _ANSWERS) and _s3_code(error) not in _NOT_ABOUT_A_FILE


def _is_lasting(error: BaseException) -> bool:
    if isinstance(error, _REFUSALS + _BUGS) or _s3_code(error) == "NoSuchBucket":
        return True
    if isinstance(error, OSError):
        return error.errno in _FULL + _LASTING or str(error).startswith("Forbidden: ")  # a 403, from gcsfs
    # Keys that are missing stay so, unlike a CredentialRetrievalError from the service that renews them.
    return type(error).__name__.endswith("CredentialsError")


def _s3_code(error: BaseException) -> str | None:
    reply = getattr(error.__cause__, "response", None)
    return reply.get("Error", {}).get("Code") if isinstance(reply, dict) else None


def lasting_failure(error: BaseException, doing: str) -> StorageError:
    advice = ""
    if isinstance(error, OSError) and error.errno in _FULL:
        advice = " The disk is full. Nothing stored is harmed: make room, then run the same command."
    return StorageError(f"Could not {doing}: {error}.{advice}")
