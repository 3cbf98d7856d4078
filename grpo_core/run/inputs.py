"""A run's model, prompts, tools and rewards, loaded and checked."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from tokenizers import Tokenizer

from grpo_core.algorithm.checks import check_custom_code
from grpo_core.algorithm.custom import CustomCode
from grpo_core.config import RunConfig
from grpo_core.config.data import DataConfig, Source
from grpo_core.config.lookups import missing_files, own_reward_verifiers, unknown_names
from grpo_core.config.rewards import RewardConfig
from grpo_core.data.example_set import ExampleSet
from grpo_core.data.examples import load_examples
from grpo_core.data.held_out import without_held_out
from grpo_core.data.prompt_set import PromptSet
from grpo_core.data.prompts import load_prompts
from grpo_core.data.spans import turn_closers
from grpo_core.data.templates import apply_template_settings, invites_thinking, read_system_prompt
from grpo_core.envs.toolbox import Toolbox
from grpo_core.errors import InputError
from grpo_core.generation.engine import check_vllm_installed, vllm_keeps_old_state
from grpo_core.generation.episode import EpisodeSpec
from grpo_core.models.families import check_supported
from grpo_core.models.layouts import check_layout
from grpo_core.models.served_template import with_training_defaults
from grpo_core.models.shape import ModelShape
from grpo_core.models.source import ModelSource, resolve_model
from grpo_core.rewards.scorer import ScorerSpec, check_ground_truth, prepare_scoring
from grpo_core.run.episodes import prepare_episodes
from grpo_core.run.lessons import lesson_warnings
from grpo_core.run.limits import Room
from grpo_core.store.folder import MODEL_CONFIGS, RunFolder

logger = logging.getLogger("grpo")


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
    custom_code: dict[str, CustomCode] = field(repr=False)
    """By the setting that names it."""
    examples: ExampleSet = field(default_factory=ExampleSet)
    """In place of prompts, in every objective but GRPO."""
    eval_examples: ExampleSet = field(default_factory=ExampleSet)
    settled: dict[str, Any] = field(default_factory=dict)
    """What the settings that follow the model and the data came to."""

    @property
    def data_fingerprint(self) -> str:
        """Which prompts are left out may change, as the ledger then deals anew. Which examples may not."""
        return self.examples.fingerprint if self.examples else self.prompts.fingerprint_as_read

    @property
    def eval_fingerprint(self) -> str:
        return (self.eval_examples or self.eval_prompts).fingerprint_as_read


def check_inputs(config: RunConfig, has_begun: bool = False, least_prompt: int = 0) -> Inputs:
    """Raises InputError. The cheap checks come first, and the download of the weights last.

    With no training prompts the model is only evaluated, and may be any that the engines can serve.
    `has_begun` is as in `load_prompts`. `least_prompt` is the limit on prompts that any stored steps had.
    """
    if problems := [*unknown_names(config), *missing_files(config)]:
        raise InputError("\n".join(problems))
    if config.engines.engine == "vllm":
        check_vllm_installed()
    if not config.is_grpo:
        return _check_examples(config, has_begun)
    trains = bool(config.data.dataset_mixer_list)
    custom_code = check_custom_code(config) if trains else {}
    source, tokenizer, room = _open_model(config, trains)
    apply_template_settings(tokenizer, config.data)
    thinks = invites_thinking(tokenizer, config.data)

    check, remap = partial(check_ground_truth, config.rewards), config.rewards.remap
    toolbox = Toolbox(config.tools, config.rewards.allow_unsandboxed_code)
    verifiers, most = own_reward_verifiers(config.rewards), room.for_a_prompt(thinks)

    def load(split: Literal["train", "eval"]) -> PromptSet:
        options: dict[str, Any] = {"verifiers": verifiers, "room": most, "has_begun": has_begun}
        return load_prompts(config.data, tokenizer, split, check, remap, toolbox, **options)

    prompts, eval_prompts = load("train") if trains else PromptSet(), load("eval")
    if config.data.dataset_mixer_eval_list and not eval_prompts:
        raise InputError("No prompts of dataset_mixer_eval_list are left to evaluate on.")
    prompts = without_held_out(prompts, eval_prompts, has_begun)
    limits = room.limits(max(prompts.longest, eval_prompts.longest, min(least_prompt, most)), thinks)
    config = config.with_leaves(limits)
    datasets = prompts.datasets | eval_prompts.datasets
    rewarded = not (prompts.needs_reward or eval_prompts.needs_reward)
    tokenizer_json = tokenizer.backend_tokenizer.to_str()
    scoring = prepare_scoring(config.rewards, datasets, tokenizer_json, environment_rewards=rewarded)
    episodes = prepare_episodes(config, toolbox, prompts.tools | eval_prompts.tools, tokenizer)

    shape = _check_weights(config, source, trains, has_engines=True)
    uses_vllm = config.engine_kind(on_gpu=config.cluster.device != "cpu") == "vllm"
    if shape.is_recurrent and uses_vllm and vllm_keeps_old_state():
        _check_no_lone_tokens(config.data.sources("train"), prompts)
        _check_no_lone_tokens(config.data.sources("eval"), eval_prompts)
    stop_token_ids, files = source.stop_token_ids(tokenizer), _files_of(tokenizer, source, config.data)
    inputs = Inputs(
        source, shape, stop_token_ids, prompts, eval_prompts, scoring, files, episodes, custom_code
    )
    return replace(inputs, settled=limits | {"tool_parser_type": episodes.config.tool_parser_type})


def _check_no_lone_tokens(sources: Sequence[Source], prompts: PromptSet) -> None:
    for source, cached in zip(sources, prompts.cached_sources, strict=False):  # an evaluation trains on none
        if places := cached.one_token_places():
            raise InputError(
                f"{source.name}, {places[0]}: this release of vLLM would answer a prompt of one token from "
                "another sample's recurrent state. Lengthen such prompts, or install vLLM 0.32."
            )


def check_replay_inputs(config: RunConfig, sampled_in: RunFolder) -> Inputs:
    """A replay needs no data, tools or rewards: only a model to which the stored ids mean the same."""
    custom_code = check_custom_code(config)
    source, tokenizer, _ = _open_model(config, trains=True)
    storage = sampled_in.storage
    names = [name for name in storage.names("tokenizer") if name not in MODEL_CONFIGS and name[0] != "."]
    files = {
        name: storage.read(f"tokenizer/{name}") for name in names
    }  # they have the template that was used
    if "tokenizer.json" not in files:  # imported traces may have none
        files = _files_of(tokenizer, source, config.data)
    elif Tokenizer.from_buffer(files["tokenizer.json"]).get_vocab() != tokenizer.get_vocab():
        raise InputError(
            f"--model_name_or_path {source.name} has another tokenizer than {sampled_in.url}, so the stored "
            "tokens would mean something else to it."
        )
    return _unscored(config, source, tokenizer, files, custom_code)


def _check_examples(config: RunConfig, has_begun: bool) -> Inputs:
    source, tokenizer, room = _open_model(config, trains=config.objective != "distill")
    if config.objective == "distill" and config.supervised.distill_top_k > len(tokenizer):
        raise InputError(f"--distill_top_k is more than the {len(tokenizer)} tokens of {source.name}.")
    examples = load_examples(config, tokenizer, "train", room.for_a_conversation)
    held_out = load_examples(config, tokenizer, "eval", room.for_a_conversation)
    examples = without_held_out(examples, held_out, has_begun)
    limits = {"max_seq_length": config.supervised.max_seq_length or max(examples.longest, held_out.longest)}
    config = config.with_leaves(limits)
    inputs = _unscored(config, source, tokenizer, _files_of(tokenizer, source, config.data), {})
    # A base model's files may not name the token with which the template ends a turn.
    stop_token_ids = tuple(dict.fromkeys([*inputs.stop_token_ids, *turn_closers(tokenizer, config.data)]))
    for warning in lesson_warnings(config, examples, stop_token_ids != inputs.stop_token_ids):
        logger.warning(warning)
    return replace(
        inputs, stop_token_ids=stop_token_ids, examples=examples, eval_examples=held_out, settled=limits
    )


def _unscored(
    config: RunConfig,
    source: ModelSource,
    tokenizer: Any,
    files: dict[str, bytes],
    custom_code: dict[str, CustomCode],
) -> Inputs:
    distills = config.objective == "distill"
    shape = _check_weights(config, source, trains=not distills, has_engines=distills)
    stop_token_ids = source.stop_token_ids(tokenizer)
    no_scoring = prepare_scoring(RewardConfig(), (), "")
    return Inputs(
        source, shape, stop_token_ids, PromptSet(), PromptSet(), no_scoring, files, EpisodeSpec(), custom_code
    )


def _open_model(config: RunConfig, trains: bool) -> tuple[ModelSource, Any, Room]:
    source = resolve_model(config.model)
    if trains:
        check_supported(source.name, source.read_json("config.json"))
    tokenizer = source.tokenizer()
    hf_config = source.hf_config(weights=False).get_text_config()
    room = Room.of(config, hf_config)
    _check_tokenizer(config.model.model_name_or_path, hf_config, tokenizer)
    return source, tokenizer, room


def _check_weights(config: RunConfig, source: ModelSource, trains: bool, has_engines: bool) -> ModelShape:
    shape = ModelShape.of(source.hf_config().get_text_config())
    check_layout(config, shape, with_learners=trains, with_engines=has_engines)
    if not trains:
        source.weight_files()  # fetches them, and refuses any that cannot be read
        return shape
    # OLMo-core takes seconds to import, which an evaluation or an earlier mistake need not wait for.
    from grpo_core.learner.conversion import check_round_trip

    check_round_trip(source)
    if shape.is_recurrent and config.learners.share_prompts and config.objective != "sft":
        logger.info("%s has recurrent layers, so share_prompts is off.", source.name)
    return shape


def _files_of(tokenizer: Any, source: ModelSource, data: DataConfig) -> dict[str, bytes]:
    """With the settings for images of a model that also takes those."""
    with TemporaryDirectory() as scratch:
        served = with_training_defaults(tokenizer, read_system_prompt(data), data.template_kwargs)
        served.save_pretrained(scratch)
        paths = [*Path(scratch).iterdir(), *source.folder(weights=False).glob("*preprocessor_config.json")]
        return {path.name: path.read_bytes() for path in paths if path.is_file()}


def _check_tokenizer(name: str, hf_config: Any, tokenizer: Any) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"The tokenizer of {name} is not backed by the `tokenizers` library.")
    if len(tokenizer) > hf_config.vocab_size:
        raise InputError(
            f"The tokenizer of {name} has {len(tokenizer)} tokens, but the model only {hf_config.vocab_size}."
        )
