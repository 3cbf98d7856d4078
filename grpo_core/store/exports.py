"""Keeping the model of a finished run that is then trained for longer."""

from grpo_core.store.folder import RunFolder, export_name
from grpo_core.store.storage import Storage


def set_model_aside(folder: RunFolder, version: int) -> None:
    """Copies `model/` to `exports/`, if it holds another policy version than the one about to be written."""
    earlier, storage = folder.require_record().model_steps or version, folder.storage
    name = export_name(earlier)
    if earlier == version or not storage.exists("model/config.json") or storage.exists(f"{name}/config.json"):
        return
    model, kept = Storage(storage.url_of("model")), Storage(storage.url_of(name))
    files = [path.removeprefix("model/") for path in storage.files("model")]
    for file in sorted(files, key=lambda file: file == "config.json"):  # last, as it marks a whole folder
        storage.check_fence()
        kept.copy(model, file)
