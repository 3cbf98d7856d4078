"""The releases of vLLM whose private names we have been tested against. Others get none of our additions."""

from importlib.metadata import version

TESTED_RELEASES = ("0.26.", "0.32.")


def is_tested_release() -> bool:
    """Without importing vLLM."""
    return version("vllm").startswith(TESTED_RELEASES)
