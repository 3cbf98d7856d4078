"""Push an exported model to the Hugging Face Hub."""

import tempfile
from collections.abc import Mapping
from concurrent import futures
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote

from grpo_core.common.errors import InputError, RunError
from grpo_core.common.retries import is_outage, with_hub_retries
from grpo_core.common.threads import in_background
from grpo_core.config import RunConfig
from grpo_core.config.naming import run_name
from grpo_core.config.outputs import TrackingConfig
from grpo_core.tracking.model_card import model_card

TOKEN_SECONDS = 10.0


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
    api.create_commit(
        repo.repo_id, [*stale, *added], commit_message=f"Add {run_name(config)}", revision=branch
    )
    return f"{repo.url}/tree/{quote(branch, safe='')}" if branch else repo.url
