"""A run's model, prompts, tools and rewards, loaded and checked."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from grpo_core.config import RunConfig
from grpo_core.config.lookups import missing_files, verifier_problems
from grpo_core.data.prompt_set import PromptSet
from grpo_core.data.prompts import load_prompts
from grpo_core.envs.toolbox import Toolbox
from grpo_core.errors import InputError
from grpo_core.generation.episode import EpisodeSpec
from grpo_core.generation.memory import ModelShape
from grpo_core.models.families import check_supported
from grpo_core.models.source import ModelSource, resolve_model
from grpo_core.rewards.scorer import ScorerSpec, check_ground_truth, prepare_scoring
from grpo_core.run.episodes import prepare_episodes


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
    episodes: EpisodeSpec = field(default_factory=EpisodeSpec)


def check_inputs(config: RunConfig) -> Inputs:
    """Raises InputError. The cheap checks come first, and the download of the weights last.

    With no training prompts the model is only evaluated, and may be any that the engines can serve.
    """
    if problems := [*verifier_problems(config), *missing_files(config)]:
        raise InputError("\n".join(problems))
    trains = bool(config.data.dataset_mixer_list)
    source = resolve_model(config.model)
    if trains:
        check_supported(source.name, source.read_json("config.json"))
    hf_config, tokenizer = source.hf_config().get_text_config(), source.tokenizer()
    _check_sizes(config, hf_config, tokenizer)

    check, remap = partial(check_ground_truth, config.rewards), config.rewards.remap
    toolbox = Toolbox(config.tools, config.rewards.allow_unsandboxed_code)
    prompts = load_prompts(config.data, tokenizer, "train", check, remap, toolbox) if trains else PromptSet()
    eval_prompts = load_prompts(config.data, tokenizer, "eval", check, remap, toolbox)
    if config.data.dataset_mixer_eval_list and not eval_prompts:
        raise InputError("No prompts of dataset_mixer_eval_list are left to evaluate on.")
    datasets = prompts.datasets | eval_prompts.datasets
    rewarded = not (prompts.needs_reward or eval_prompts.needs_reward)
    tokenizer_json = tokenizer.backend_tokenizer.to_str()
    scoring = prepare_scoring(config.rewards, datasets, tokenizer_json, environment_rewards=rewarded)
    episodes = prepare_episodes(config, toolbox, prompts.tools | eval_prompts.tools, tokenizer)

    with TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        files = {path.name: path.read_bytes() for path in Path(scratch).iterdir() if path.is_file()}

    if trains:
        # OLMo-core takes seconds to import, which an evaluation or an earlier mistake need not wait for.
        from grpo_core.learner.conversion import check_round_trip

        check_round_trip(source)
    else:
        source.weight_files()  # fetches them, and refuses any that cannot be read
    shape, stop_token_ids = ModelShape.of(hf_config), source.stop_token_ids(tokenizer)
    return Inputs(source, shape, stop_token_ids, prompts, eval_prompts, scoring, files, episodes)


def _check_sizes(config: RunConfig, hf_config: Any, tokenizer: Any) -> None:
    name, longest = config.model.model_name_or_path, config.max_request_length
    if longest > getattr(hf_config, "max_position_embeddings", longest):
        raise InputError(
            f"max_prompt_token_length plus the response length is {longest} tokens, but "
            f"{name} has only {hf_config.max_position_embeddings} positions."
        )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"The tokenizer of {name} is not backed by the `tokenizers` library.")
    if len(tokenizer) > hf_config.vocab_size:
        raise InputError(
            f"The tokenizer of {name} has {len(tokenizer)} tokens, but the model only {hf_config.vocab_size}."
        )
