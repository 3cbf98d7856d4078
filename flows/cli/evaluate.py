"""`grpo eval RUN`: the model and the settings that a run stands for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory

from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.loading import load_config
from grpo_core.config.objectives import GRPO
from grpo_core.run.stored_code import check_stored_settings
from grpo_core.store.folder import RunFolder, export_name
from grpo_core.store.storage import Storage
from grpo_flows.cli.export import Step, choose_checkpoint, export_checkpoint

# They would name the training run, its starting model, or what makes sense only with its learner.
_NOT_INHERITED: dict[str, object] = dict.fromkeys(
    ("run_name", "model_revision", "custom_loss", "custom_advantage", "vllm_enable_sleep_mode")
)
_NOT_INHERITED["load_in_4bit"] = False  # an export already holds the 4-bit values, with the adapter added


@contextmanager
def evaluation_of_run(
    folder: RunFolder, step: Step, recipe: str | None, flags: Sequence[str]
) -> Iterator[RunConfig]:
    """A GRPO run's own settings lie under the recipe and flags. Its model is there until the block ends."""
    stored = folder.config_to_resume()
    if not stored.objective.trains:
        raise InputError(f"{folder.url} is a run of `grpo {stored.objective.name}`, which trains no model.")
    version, name = _choose_model(folder, step)
    own = {"exp_name": f"{stored.run.run_name:.120}__step{version}", "output_dir": stored.run.output_dir}
    base = (stored.with_settings(_NOT_INHERITED) if stored.objective is GRPO else RunConfig()).with_settings(
        own
    )
    base = base.with_settings({"trust_remote_code": stored.model.trust_remote_code})
    config = load_config(recipe, flags, overrides={"model_name_or_path": folder.url}, base=base)
    check_stored_settings(config, base, folder)
    if not folder.storage.exists(f"{name}/config.json"):
        export_checkpoint(folder.url, version, "float32", is_adapter=False, overwrite=False)
    with _on_this_machine(Storage(folder.storage.url_of(name))) as path:
        yield config.with_settings({"model_name_or_path": path})


def _choose_model(folder: RunFolder, step: Step) -> tuple[int, str]:
    """Its policy version, and the folder that holds it or will. An export needs no checkpoint."""
    final, storage = folder.require_record().model_steps, folder.storage
    has_final = final is not None and storage.exists("model/config.json")
    if isinstance(step, int) and (storage.exists(f"{export_name(step)}/config.json") or step == final):
        version = step
    elif step is None and final and has_final and final >= max(folder.checkpoints.versions(), default=0):
        version = final
    else:
        version = choose_checkpoint(folder, step)
    return version, "model" if has_final and version == final else export_name(version)


@contextmanager
def _on_this_machine(model: Storage) -> Iterator[str]:
    if model.is_local:
        yield model.url
        return
    with TemporaryDirectory(prefix="grpo-model-") as scratch:
        for file in model.files(""):
            Storage(scratch).copy(model, file)
        yield scratch
