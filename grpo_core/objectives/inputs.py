"""A run's model, prompts, tools and rewards, loaded and checked."""

from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from grpo_core.common.errors import InputError
from grpo_core.common.user_code import UserCode
from grpo_core.config import RunConfig
from grpo_core.config.data import DataConfig
from grpo_core.config.lookups import missing_files, unknown_names
from grpo_core.config.rewards import RewardConfig
from grpo_core.data.example_set import ExampleSet
from grpo_core.data.prompt_set import PromptSet
from grpo_core.data.templates import read_system_prompt
from grpo_core.engines.interface import check_vllm_installed
from grpo_core.learner.pretrained import for_training, resolve_model
from grpo_core.models.families import check_supported, rope_settings
from grpo_core.models.served_template import with_training_defaults
from grpo_core.models.shape import ModelShape, shape_of
from grpo_core.models.source import ModelSource
from grpo_core.objectives.lengths import TokenBudget
from grpo_core.planning.layouts import check_layout
from grpo_core.rewards.scorer import ScorerSpec, prepare_scoring
from grpo_core.sampling.episode_setup import EpisodeSpec


@dataclass(frozen=True)
class Inputs:
    source: ModelSource
    shape: ModelShape
    stop_token_ids: tuple[int, ...]
    prompts: PromptSet
    eval_prompts: PromptSet
    scoring: ScorerSpec
    tokenizer_files: dict[str, bytes] = field(repr=False)
    """With the chat template in use."""
    episodes: EpisodeSpec
    custom_code: dict[str, UserCode] = field(repr=False)
    """By the setting that names it."""
    examples: ExampleSet = field(default_factory=ExampleSet)
    """In place of prompts, in every objective but GRPO."""
    eval_examples: ExampleSet = field(default_factory=ExampleSet)
    settled: dict[str, Any] = field(default_factory=dict)
    """What the settings that follow the model and the data came to."""

    @property
    def data_fingerprint(self) -> str:
        """Which prompts are left out may change, as their order then starts anew. Which examples may not."""
        return self.examples.fingerprint if self.examples else self.prompts.fingerprint_as_read

    @property
    def eval_fingerprint(self) -> str:
        return (self.eval_examples or self.eval_prompts).fingerprint_as_read


def check_available(config: RunConfig) -> None:
    """That all which the settings name is there. Raises InputError."""
    if problems := [*unknown_names(config), *missing_files(config)]:
        raise InputError("\n".join(problems))
    if config.engines.engine == "vllm":
        check_vllm_installed()


def unscored_inputs(
    config: RunConfig,
    source: ModelSource,
    tokenizer: Any,
    files: dict[str, bytes],
    custom_code: dict[str, UserCode],
) -> Inputs:
    shape = check_weights(config, source, config.objective.trains, has_engines=config.objective.is_teacher)
    stop_token_ids = source.stop_token_ids(tokenizer)
    no_scoring = prepare_scoring(RewardConfig(), (), "")
    return Inputs(
        source, shape, stop_token_ids, PromptSet(), PromptSet(), no_scoring, files, EpisodeSpec(), custom_code
    )


def open_model(config: RunConfig, trains: bool) -> tuple[ModelSource, Any, TokenBudget]:
    if trains:
        check_layout(config, None, with_engines=False)  # before minutes are spent on the weights
    source = resolve_model(config.model)
    if trains:
        check_supported(source.name, source.read_json("config.json"))
        source = for_training(source, config.optimizer)
    tokenizer = source.tokenizer()
    hf_config = source.hf_config(weights=False).get_text_config()
    for rope in rope_settings(hf_config) if trains else ():
        # Past that length, LongRoPE changes the angles of a whole row, and so of tokens already sampled.
        if rope.get("rope_type") == "longrope":
            hf_config.max_position_embeddings = rope["original_max_position_embeddings"]
    budget = TokenBudget.of(config, hf_config)
    _check_tokenizer(config.model.model_name_or_path, hf_config, tokenizer)
    return source, tokenizer, budget


def check_weights(config: RunConfig, source: ModelSource, trains: bool, has_engines: bool) -> ModelShape:
    hf = source.hf_config()
    if not trains:
        check_layout(config, shape := shape_of(hf), with_engines=has_engines)
        source.weight_files()  # fetches them, and refuses any that cannot be read
        return shape
    # The back end takes seconds to import, which an evaluation or an earlier mistake need not wait for.
    from grpo_core.learner.admission import admit
    from grpo_core.learner.conversion import check_continues

    shape = admit(config, source, has_engines)
    if source.keeps_adapter:
        check_continues(config, source)
    return shape


def tokenizer_files(tokenizer: Any, source: ModelSource, data: DataConfig) -> dict[str, bytes]:
    """With the settings for images of a model that also takes those."""
    with TemporaryDirectory() as scratch:
        served = with_training_defaults(tokenizer, read_system_prompt(data), data.template_kwargs)
        served.save_pretrained(scratch)
        paths = [*Path(scratch).iterdir(), *source.folder(weights=False).glob("*processor_config.json")]
        return {path.name: path.read_bytes() for path in paths if path.is_file()}


def _check_tokenizer(name: str, hf_config: Any, tokenizer: Any) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"The tokenizer of {name} is not backed by the `tokenizers` library.")
    added, template = tokenizer.added_tokens_decoder, str(tokenizer.chat_template)

    def is_never_used(token: int) -> bool:
        """Such as the marker for an image in Gemma 3 1B's."""
        is_marker = token in added and added[token].special and added[token].content not in template
        return is_marker and token not in (tokenizer.bos_token_id, tokenizer.eos_token_id)

    if not all(map(is_never_used, range(hf_config.vocab_size, len(tokenizer)))):
        raise InputError(
            f"The tokenizer of {name} has {len(tokenizer)} tokens, but the model only {hf_config.vocab_size}."
        )
