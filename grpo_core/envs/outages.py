"""Telling a service that is down from a call that was wrong, whichever HTTP client a tool uses."""

from grpo_core.envs.interface import ServiceError

# By package and name, so that none of them has to be installed.
_UNREACHABLE = {
    "aiohttp": {"ClientConnectionError"},
    "httpx": {"NetworkError", "TimeoutException", "RemoteProtocolError"},
    "requests": {"ConnectionError", "Timeout"},
    "urllib": {"URLError"},
}


def is_outage(error: BaseException) -> bool:
    if isinstance(error, ServiceError | ConnectionError):
        return True
    kinds = [(kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__]
    if not any(package in _UNREACHABLE for package, _ in kinds):
        return False
    response = getattr(error, "response", None)
    if status := getattr(response, "status_code", None) or getattr(error, "status", None):
        return status == 429 or status >= 500
    return any(name in _UNREACHABLE.get(package, ()) for package, name in kinds)
