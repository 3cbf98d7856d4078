"""Code that comes with a run is run only if this user gave it, or says to trust it."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from grpo_core.algorithm.custom import CustomCode, stored_files
from grpo_core.config import RunConfig
from grpo_core.envs.catalogue import BUILT_IN
from grpo_core.errors import InputError
from grpo_core.redaction import without_credentials
from grpo_core.rewards.reference import RewardReference
from grpo_core.store.folder import RunFolder
from grpo_core.store.log import Footer
from grpo_core.store.trust import is_remembered, remember


def check_stored_settings(config: RunConfig, stored: RunConfig, folder: RunFolder) -> None:
    """For a command that lays the user's settings over those `stored` in `folder`. Raises InputError."""
    inherited = set(_references(config)) & set(_references(stored))
    _check(inherited, config, folder, config.run_url)


def check_stored_steps(config: RunConfig, footers: Iterable[Footer], folder: RunFolder) -> None:
    """A step is trained on with the loss that its file names."""
    losses = {footer.settings.get("loss", {}).get("custom_loss") for footer in footers}
    _check(losses - {None}, config, folder, folder.url)


def remember_as_own(config: RunConfig, custom_code: Iterable[CustomCode]) -> None:
    """Once the code has been run at the user's word."""
    for code in custom_code:
        remember(_digests(code.sources.files))
    for reference in _references(config):
        remember(without_credentials(reference))


def _check(references: Iterable[str], config: RunConfig, folder: RunFolder, run_url: str) -> None:
    for reference in sorted(references) if not config.model.trust_remote_code else ():
        if (files := stored_files(reference, run_url)) is not None:
            is_own = not files or is_remembered(_digests(files))  # with none, it will be reported as missing
        else:
            is_own = is_remembered(without_credentials(reference)) or _lies_apart(reference, folder)
        if not is_own:
            raise InputError(
                f"{folder.url} would run {reference}, which is not code that you have given on this machine. "
                "Read it, and if you trust it, add --trust_remote_code."
            )


def _references(config: RunConfig) -> list[str]:
    tools = [tool for tool in config.tools.tools if tool not in BUILT_IN]
    custom = filter(None, [config.loss.custom_loss, config.filters.custom_advantage])
    return [*config.rewards.reward_functions, *tools, *custom]


def _lies_apart(reference: str, folder: RunFolder) -> bool:
    """Whether it is installed, or a file of this machine that cannot have come with the run."""
    parsed = RewardReference.parse(reference)
    if not parsed.is_local:
        return "://" not in reference
    is_inside = os.path.realpath(parsed.target).startswith(os.path.realpath(folder.url) + os.sep)
    # A relative path, or one through /proc, would lead to wherever the run was unpacked.
    is_fixed = parsed.target == os.path.abspath(parsed.target) and not re.match(
        "/+(proc|dev)/", parsed.target
    )
    return is_fixed and not is_inside


def _digests(files: Mapping[str, bytes]) -> dict[str, Any]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
