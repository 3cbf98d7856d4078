"""Push an exported model to the Hugging Face Hub, with a model card."""

import json
import re
import tempfile
from collections.abc import Mapping
from concurrent import futures
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

from grpo_core.common.errors import InputError, RunError
from grpo_core.common.redaction import in_strings
from grpo_core.common.retries import is_outage, with_hub_retries
from grpo_core.common.threads import in_background
from grpo_core.config import RunConfig
from grpo_core.config.naming import learning_settings, run_name
from grpo_core.config.outputs import TrackingConfig

TOKEN_SECONDS = 10.0
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FOLDERS = re.compile(r"(^|=)(/|~/|\.\.?/|[\w:+-]+://)([^?]*/)?(?P<name>[^/?]*)(\?.*)?$")


def hub_problems(tracking: TrackingConfig) -> list[str]:
    """What a push would lack. Uses no network."""
    from huggingface_hub import get_token
    from huggingface_hub.utils import validate_repo_id

    problems = []
    if not tracking.hf_repo_id:
        problems.append("--push_to_hub needs --hf_repo_id")
    elif tracking.hf_entity and not _repo_id(tracking).startswith(f"{tracking.hf_entity}/"):
        problems.append(f"--hf_repo_id {tracking.hf_repo_id} is not under --hf_entity {tracking.hf_entity}")
    else:
        try:
            validate_repo_id(_repo_id(tracking))
        except ValueError as error:
            problems.append(f"--hf_repo_id: {error}")
    if not get_token():
        problems.append("--push_to_hub needs a token that may write: set HF_TOKEN, or run `hf auth login`")
    return problems


def check_token() -> None:
    """Raises InputError only if the Hub says no. One that is out of reach may be back by the end."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    try:
        account = in_background("hub token", HfApi().whoami).result(TOKEN_SECONDS)
    except Exception as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code == HTTPStatus.UNAUTHORIZED:
            raise InputError(f"--push_to_hub: {error}") from error
        return
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise InputError("--push_to_hub needs a token that may write, and this one may only read.")


def push_model(config: RunConfig, model_url: str, metrics: Mapping[str, float]) -> str:
    """Upload the folder at `model_url` and a model card in one commit. Returns the model's address."""
    if problems := hub_problems(config.tracking):
        raise InputError("\n".join(problems))

    def push() -> str:
        with tempfile.TemporaryDirectory(prefix="grpo-push-") as scratch:
            files = _local_files(model_url, Path(scratch))
            # A repeated commit sends no weights twice.
            return with_hub_retries(lambda: _commit(config, files, model_card(config, metrics)), is_outage)

    address = in_background("push to hub", push)  # the Hub's client has no time limit of its own
    futures.wait([address], config.cluster.task_timeout)
    failure = address.exception() if address.done() else "it took longer than task_timeout"
    if failure and not isinstance(failure, InputError):
        raise RunError(
            f"Could not push to {_repo_id(config.tracking)}: {failure}\nThe model is still at {model_url}"
        )
    return address.result()


def _repo_id(tracking: TrackingConfig) -> str:
    name, owner = tracking.hf_repo_id or "", tracking.hf_entity
    return f"{owner}/{name}" if owner and "/" not in name else name


def _local_files(model_url: str, scratch: Path) -> dict[str, Path]:
    """The model's files by their names in the repository. Remote ones are copied to `scratch`."""
    from fsspec.core import url_to_fs
    from fsspec.implementations.local import LocalFileSystem

    fs, folder = url_to_fs(model_url)
    paths = {path.removeprefix(folder).lstrip("/"): path for path in fs.find(folder)}
    if "config.json" not in paths:
        raise InputError(f"{model_url} is not an exported model: it has no config.json")
    if isinstance(fs, LocalFileSystem):
        return {name: Path(path) for name, path in paths.items()}
    copies = {name: scratch / str(index) for index, name in enumerate(paths)}
    for name, copy in copies.items():
        fs.get_file(paths[name], str(copy))
    return copies


def _commit(config: RunConfig, files: Mapping[str, Path], card: str) -> str:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api, branch = HfApi(), config.tracking.hf_repo_revision
    repo = api.create_repo(_repo_id(config.tracking), private=config.tracking.hf_private, exist_ok=True)
    if branch:
        api.create_branch(repo.repo_id, branch=branch, exist_ok=True)
    contents: dict[str, Path | bytes] = {**files, "README.md": card.encode()}
    # Weights of an earlier push, sharded another way, would be loaded in place of these.
    stale = [
        CommitOperationDelete(name)
        for name in api.list_repo_files(repo.repo_id, revision=branch)
        if fnmatchcase(name, "model*.safetensors*") and "/" not in name and name not in contents
    ]
    added = [CommitOperationAdd(name, content) for name, content in contents.items()]
    message = f"Add {run_name(config)}"
    api.create_commit(repo.repo_id, [*stale, *added], commit_message=message, revision=branch)
    return f"{repo.url}/tree/{quote(branch, safe='')}" if branch else repo.url


def model_card(config: RunConfig, metrics: Mapping[str, float]) -> str:
    base = config.model.model_name_or_path
    tags = f"tags: [{config.objective.name}, grpo-flow]"
    header = ["library_name: transformers", "pipeline_tag: text-generation", tags]
    if _HUB_ID.fullmatch(base) and not Path(base).exists():
        header.append(f"base_model: {json.dumps(base)}")
    given = in_strings(config.flat())  # As written, since a leading ./ is what tells a path from a Hub id.
    settings = {name: _public(name, given[name]) for name in learning_settings(config)}
    parts = [
        "\n".join(["---", *header, "---"]),
        f"# `{run_name(config)}`",
        f"Trained with {config.objective.title} by grpo-flow, for {config.sizes.steps:,} steps "
        f"of {config.sizes.samples_per_step:,} samples.",
        "## Settings",
        "Those that affect learning and are not grpo-flow's defaults. Files are given without their folders.",
        _block({**settings, "seed": config.run.seed}),
    ]
    if metrics:
        rounded = {name: float(f"{value:.6g}") for name, value in sorted(metrics.items())}
        parts += ["## Final metrics", _block(rounded)]
    return "\n\n".join(parts) + "\n"


def _block(values: Mapping[str, Any]) -> str:
    """JSON escapes line breaks, so no name or value can end the fence and be read as Markdown or HTML."""
    lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in values.items()]
    return "\n".join(["```json", "{", ",\n".join(lines), "}", "```"])


def _public(name: str, value: Any) -> Any:
    """A path says who trained the model and where, and a URL may hold a password or a signature."""
    if isinstance(value, list):
        return [_public(name, item) for item in value]
    if isinstance(value, str) and name != "stop_strings":
        return _FOLDERS.sub(lambda path: path[1] + path["name"].rpartition("@")[2], value.rstrip("/"))
    return value
