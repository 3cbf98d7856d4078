"""`train.log`, which takes all that a run's processes print."""

import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from grpo_core.common.errors import GrpoError, InputError, LeaseError, RunError, RunStopped, StorageError
from grpo_core.run.setup import check_is_run_or_unused, output_dir_errors
from grpo_core.store.folder import LOG_FILE, RunFolder
from grpo_flows.cli.terminal import redirected


@contextmanager
def logged(folder: RunFolder) -> Iterator[dict[int, TextIO]]:
    """Yields what descriptors 1 and 2 were. An error is logged in full, and comes out as a `GrpoError`."""
    with _log_file(folder) as path:
        try:
            with redirected(path) as screens:
                try:
                    yield screens
                except Exception as error:
                    if not isinstance(error, RunStopped):
                        with suppress(OSError):  # the disk may be full
                            traceback.print_exc()
                    raise
        except (InputError, RunStopped):
            raise
        except Exception as error:
            message = str(error) if isinstance(error, GrpoError) else f"{type(error).__name__}: {error}"
            raise RunError(f"{message}\nThe log is {folder.storage.url_of(LOG_FILE)}") from error


@contextmanager
def _log_file(folder: RunFolder) -> Iterator[Path]:
    """In the run's folder. A remote folder gets it at the end, since objects cannot be appended to."""
    storage = folder.storage
    with tempfile.TemporaryDirectory(prefix="grpo-log-") as scratch:
        path = Path(folder.url if storage.is_local else scratch, LOG_FILE)
        with output_dir_errors(folder):
            check_is_run_or_unused(folder)
            is_new = not storage.exists(LOG_FILE)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            if not storage.is_local and not is_new:
                path.write_bytes(storage.read(LOG_FILE))
        refused = outsider = False
        try:
            yield path
        except InputError:
            refused = is_new and not storage.exists("run.json")
            raise
        except RunError as error:
            outsider = isinstance(error.__cause__, LeaseError)
            raise
        finally:
            with suppress(OSError, StorageError):
                if refused:  # a run that never began leaves nothing behind
                    path.unlink()
                    path.parent.rmdir()
                elif not storage.is_local and not outsider:
                    storage.upload(path, LOG_FILE)
