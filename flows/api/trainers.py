"""The trainers, which turn Python objects and keywords into a run's settings, and start its flow."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from grpo_core.common.errors import GrpoError, InputError
from grpo_core.common.janitor import Janitor
from grpo_core.config import RunConfig
from grpo_core.config.loading import load_for
from grpo_core.store.folder import RunFolder
from grpo_flows.api.keywords import Keywords
from grpo_flows.api.notebook import in_notebook, show_report, without_traceback
from grpo_flows.api.scratch import as_files, without_place
from grpo_flows.api.trained_run import TrainedRun

if TYPE_CHECKING:
    from grpo_flows.api.session import Callback


class _Trainer:
    objective: ClassVar[str]

    def __init__(
        self,
        model: str | os.PathLike | None = None,
        *,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        callbacks: "Callback | Sequence[Callback]" = (),
        recipe: str | None = None,
        **settings: Any,
    ) -> None:
        """Nothing is read or checked until `train` is called.

        Args:
            model: A Hub id or a folder.
            train_dataset: A `datasets.Dataset`, a DataFrame, a list of dicts, a file or a Hub id.
            eval_dataset: The same, held out.
            callbacks: Each is called after every step with its number and metrics, and returns True to stop.
            recipe: A shipped recipe or a YAML file, for the settings that are not given here.
            settings: Any setting, by its own name or by TRL's.
        """
        named = {"model": model, "train_dataset": train_dataset, "eval_dataset": eval_dataset}
        self._keywords = {name: value for name, value in named.items() if value is not None} | settings
        self._callbacks: list[Any] = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
        self._recipe = recipe

    def train(self, resume_from_checkpoint: Literal[True] | None = None) -> TrainedRun:
        """Trains, or resumes the run that the same arguments began. A mistake raises InputError.

        So TRL's `resume_from_checkpoint=True` asks for what happens anyway.
        """
        if resume_from_checkpoint not in (None, True):
            advice = "the same call always resumes its run. To begin another, give a new run_name."
            raise without_traceback(InputError(f"resume_from_checkpoint: {advice}"))
        warnings.filterwarnings("ignore", "IProgress not found")  # tqdm's, in a notebook with no widgets
        from grpo_flows.api.session import run_flow  # It imports Prefect, which takes seconds.

        with self._configured() as (config, reword):
            url = RunFolder.of(config).url
            try:
                run_flow(config, self._callbacks, reword)
            except KeyboardInterrupt:
                resuming = f"Interrupted. The same call resumes {url}"
                raise without_traceback(KeyboardInterrupt(resuming)) from None
        run = TrainedRun(url)
        if in_notebook():
            show_report(run.folder)
        return run

    @contextmanager
    def _configured(self) -> Iterator[tuple[RunConfig, Callable[[str], str]]]:
        """Also yields what puts a message in the caller's terms. Errors come out in those."""
        keywords = Keywords(self.objective, self._keywords)
        with closing(Janitor("grpo-given-")) as scratch:

            def reword(message: str) -> str:
                return keywords.in_message(without_place(message, scratch.folder))

            try:
                if not all(map(callable, self._callbacks)):
                    raise InputError("callbacks: each must be a function of a step's number and its metrics.")
                settings = as_files(keywords.settings(), scratch.folder)
                yield load_for(self.objective, self._recipe, overrides=settings), reword
            except InputError as error:
                raise without_traceback(InputError(reword(str(error)))) from None
            except GrpoError as error:  # its message names the log, which has the traceback
                raise without_traceback(error) from None


class GRPOTrainer(_Trainer):
    """Trains a model with GRPO. Rewards, `tools` and `rollout` may be any functions, closures or lambdas."""

    objective = "grpo"

    def __init__(
        self, model: str | os.PathLike | None = None, reward_funcs: Any = None, **options: Any
    ) -> None:
        """`reward_funcs` is one function or a list. The rest are as for `SFTTrainer`."""
        if reward_funcs is not None:
            unscaled = {} if options.get("recipe") else {"verification_reward": 1}  # as in TRL
            options = unscaled | options | {"reward_funcs": reward_funcs}
        super().__init__(model, **options)


class SFTTrainer(_Trainer):
    """Trains a model on the assistant's turns of conversations."""

    objective = "sft"


class DPOTrainer(_Trainer):
    """Trains a model on pairs of a chosen and a rejected answer."""

    objective = "dpo"
