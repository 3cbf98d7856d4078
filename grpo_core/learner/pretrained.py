"""Opening the model that a run starts from. An OLMo-core checkpoint is first converted to Hugging Face's."""

import shutil
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from grpo_core.common.errors import InputError, RunError
from grpo_core.config.run_config import ModelConfig
from grpo_core.models.source import ModelSource

LOCK_SECONDS = 2 * 3600


def resolve_model(config: ModelConfig) -> ModelSource:
    """Pin the model to an absolute path or a commit. Its weights are not fetched yet."""
    path = Path(config.model_name_or_path).expanduser()
    if path.is_dir():
        source = ensure_converted(ModelSource(str(path.resolve()), None, config.trust_remote_code))
    else:
        source = ModelSource(config.model_name_or_path, config.model_revision, config.trust_remote_code)
        source = replace(source, revision=source.folder(weights=False).name)
    if not source.read_json("config.json"):
        hint = f" It is a run, whose trained model is {path / 'model'}." * (path / "run.json").exists()
        raise InputError(f"--model_name_or_path {source.name} has no config.json.{hint}")
    return source


def ensure_converted(source: ModelSource) -> ModelSource:
    """Call it on each machine before the model is read there. Ranks on one machine wait for the first."""
    folder = source.converted_folder()
    if folder is None or folder.exists():
        return source
    from grpo_core.learner.backends.olmo_core.native import convert  # which takes seconds to import

    scratch = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock"), timeout=LOCK_SECONDS):
            if not folder.exists():
                shutil.rmtree(scratch, ignore_errors=True)
                convert(source, scratch)
                scratch.rename(folder)
    except Timeout as error:
        raise RunError(f"Waited {LOCK_SECONDS} s for another process to convert {source.name}.") from error
    except OSError as error:
        raise RunError(f"Could not convert {source.name} into {folder.parent}: {error}") from error
    return source
