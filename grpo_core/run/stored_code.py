"""Code that comes with a run is run only if this user gave it, or says to trust it."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from grpo_core.common.errors import InputError
from grpo_core.common.redaction import in_strings, without_credentials
from grpo_core.common.user_code import CodeReference, UserCode, absolute_reference, find_code
from grpo_core.config import RunConfig
from grpo_core.config.naming import run_url
from grpo_core.envs.definition import BUILT_IN
from grpo_core.store.code import read_copy
from grpo_core.store.folder import RunFolder
from grpo_core.store.log import Footer
from grpo_core.store.trust import is_remembered, remember

_INSTALLED = re.compile(r"/(lib\w*/python[\d.]*t?|(site|dist)-packages)/")


def check_stored_settings(config: RunConfig, stored: RunConfig, folder: RunFolder) -> None:
    """For a command that lays the user's settings over those `stored` in `folder`. Raises InputError."""
    inherited = set(_references(config)) & set(_references(stored))
    _check(inherited & set(_custom(config)), config, folder, run_url(config))
    _check(inherited & set(_others(config)), config, folder, run_url=None)


def check_stored_steps(config: RunConfig, footers: Iterable[Footer], folder: RunFolder) -> None:
    """A step is trained on with the loss that its file names."""
    losses = {footer.config.loss.custom_loss for footer in footers}
    _check(filter(None, losses), config, folder, folder.url)


def remember_as_own(config: RunConfig, custom_code: Iterable[UserCode]) -> None:
    """Once the code has been run at the user's word."""
    for code in custom_code:
        remember(_digests(code.files))
    for reference in _references(config):
        if not (parsed := CodeReference.parse(reference)).is_pickle:
            remember(_as_noted(reference))
        elif reference not in _custom(config):
            remember(_digests(find_code(parsed).files))


def _check(references: Iterable[str], config: RunConfig, folder: RunFolder, run_url: str | None) -> None:
    """It judges the very files that will be loaded. Only a loss or an advantage is sought in `run_url`."""
    for reference in sorted(references) if not config.model.trust_remote_code else ():
        parsed = CodeReference.parse(reference)
        if reference.startswith("{"):
            is_own = is_remembered(reference)
        elif (run_url or parsed.is_pickle) and (copy := read_copy(parsed, run_url)) and copy.files:
            is_own = is_remembered(_digests(copy.files))
        else:
            is_own = is_remembered(_as_noted(reference)) or _is_own_file(reference, folder)
        if not is_own:
            advice = "Read it, and if you trust it"
            advice = (
                "A pickle can do anything, so only if you trust its maker" if parsed.is_pickle else advice
            )
            raise InputError(
                f"{folder.url} would run {reference}, which is not code that you have given on this machine. "
                f"{advice}, add --trust_remote_code."
            )


def _references(config: RunConfig) -> list[str]:
    return [*_custom(config), *_others(config)]


def _custom(config: RunConfig) -> list[str]:
    return list(filter(None, [config.loss.custom_loss, config.filters.custom_advantage]))


def _others(config: RunConfig) -> list[str]:
    tools = [tool for tool in config.tools.tools if tool not in BUILT_IN]
    tools += [config.tools.rollout] if config.tools.rollout else []
    # An MCP server's `command` is code too, with its arguments and its environment.
    servers = [in_strings(options) for options in config.tools.tool_configs if options.get("command")]
    commands = [json.dumps(options, sort_keys=True) for options in servers]
    return [*config.rewards.reward_functions, *tools, *commands]


def _as_noted(reference: str) -> str:
    """The same relative path is other code in another directory."""
    return reference if reference.startswith("{") else without_credentials(absolute_reference(reference))


def _is_own_file(reference: str, folder: RunFolder) -> bool:
    """Whether this user keeps it apart from the run. Installed code will not do: think of `os:system`."""
    parsed = CodeReference.parse(reference)
    if not parsed.is_local:
        return parsed.is_file and parsed.is_missing  # and will be reported as such
    # A relative path, or one through /proc, would lead to wherever the run was unpacked.
    if parsed.target != os.path.abspath(parsed.target) or re.match("/+(proc|dev)/", parsed.target):
        return False
    path = Path(parsed.target).resolve()
    is_apart = not path.is_relative_to(os.path.realpath(folder.url)) and not _INSTALLED.search(str(path))
    owner = (path if parsed.is_file else path.parent).stat().st_uid
    return is_apart and owner == os.getuid() and parsed.attribute.isidentifier()


def _digests(files: Mapping[str, bytes]) -> dict[str, Any]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
