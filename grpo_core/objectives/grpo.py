"""GRPO: the engines sample groups of responses, and the policy moves towards the better ones of each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from grpo_core.algorithm.custom import check_custom_code
from grpo_core.common.errors import InputError
from grpo_core.config import RunConfig
from grpo_core.config.data import Source
from grpo_core.config.defaults import AGENT_PROMPT_LENGTH, LEAST_STEPS
from grpo_core.config.lookups import own_reward_verifiers
from grpo_core.data.mixture import without_held_out
from grpo_core.data.prompt_set import PromptSet
from grpo_core.data.prompts import load_prompts
from grpo_core.data.templates import apply_template_settings, invites_thinking
from grpo_core.engines.interface import vllm_keeps_old_state
from grpo_core.envs.toolbox import Toolbox
from grpo_core.objectives.base import Metrics, Objective, Workers
from grpo_core.objectives.inputs import Inputs, check_available, check_weights, open_model, tokenizer_files
from grpo_core.planning.layouts import engine_kind
from grpo_core.rewards.composition import AGENT_REWARD
from grpo_core.rewards.scorer import check_ground_truth, prepare_scoring
from grpo_core.sampling.episode_setup import find_agent, prepare_agent, prepare_episodes
from grpo_core.store.folder import RunFolder
from grpo_core.store.record import Origin

if TYPE_CHECKING:
    from grpo_core.learner.learner import Update


class Grpo(Objective):
    generates = True
    tokens_metric, speed_metric = "batch/generated_tokens", "val/actor_tokens_per_second"

    @classmethod
    def load_inputs(cls, config: RunConfig, earlier: RunFolder | None, has_begun: bool) -> Inputs:
        check_available(config)
        trains = config.objective.trains
        custom_code = check_custom_code(config) if trains else {}
        agent = find_agent(config.tools)
        source, tokenizer, budget = open_model(config, trains)
        apply_template_settings(tokenizer, config.data)
        thinks = invites_thinking(tokenizer, config.data)

        check, remap = partial(check_ground_truth, config.rewards), config.rewards.remap
        toolbox = Toolbox(config.tools, config.rewards.allow_unsandboxed_code)
        verifiers = own_reward_verifiers(config)
        most = budget.for_a_prompt(thinks)

        def load(split: Literal["train", "eval"]) -> PromptSet:
            options: dict[str, Any] = {"verifiers": verifiers, "room": most, "has_begun": has_begun}
            return load_prompts(config.data, tokenizer, split, check, remap, toolbox, **options)

        prompts, eval_prompts = load("train") if trains else PromptSet(), load("eval")
        if config.data.dataset_mixer_eval_list and not (eval_prompts or has_begun):
            raise InputError("No prompts of dataset_mixer_eval_list are left to evaluate on.")
        prompts = without_held_out(prompts, eval_prompts, has_begun)
        # The stored steps must still fit.
        least_prompt = earlier.stored_config().sizes.prompt_length if earlier else 1
        least_prompt = max(least_prompt, AGENT_PROMPT_LENGTH) if agent else least_prompt
        limits = budget.limits(max(prompts.longest, eval_prompts.longest, min(least_prompt, most)), thinks)
        config = config.with_settings(limits)
        datasets = prompts.datasets | eval_prompts.datasets
        rewarded = not (prompts.needs_reward or eval_prompts.needs_reward)
        tokenizer_json = tokenizer.backend_tokenizer.to_str()
        scoring = prepare_scoring(config.rewards, datasets, tokenizer_json, environment_rewards=rewarded)
        if agent and AGENT_REWARD in scoring.hashes:
            raise InputError(f"--reward_functions: the agent's own reward is already named {AGENT_REWARD!r}.")
        if agent:
            episodes = prepare_agent(config, agent, tokenizer)
        else:
            episodes = prepare_episodes(config, toolbox, prompts.tools | eval_prompts.tools, tokenizer)

        shape = check_weights(config, source, trains, has_engines=True)
        uses_vllm = engine_kind(config.engines, on_gpu=config.cluster.device != "cpu") == "vllm"
        if shape.is_recurrent and uses_vllm and vllm_keeps_old_state():
            _check_no_lone_tokens(config.data.sources("train"), prompts)
            _check_no_lone_tokens(config.data.sources("eval"), eval_prompts)
        stop_token_ids = source.stop_token_ids(tokenizer)
        files = tokenizer_files(tokenizer, source, config.data)
        inputs = Inputs(
            source, shape, stop_token_ids, prompts, eval_prompts, scoring, files, episodes, custom_code
        )
        return replace(inputs, settled=limits | {"tool_parser_type": episodes.config.tool_parser_type})

    @classmethod
    def length(cls, config: RunConfig, inputs: Inputs, stored: RunConfig | None) -> dict[str, Any]:
        """One setting holds it, so that a resume can change it by any of the three."""
        episodes = count_episodes(config, len(inputs.prompts))
        return {"total_episodes": episodes, "num_train_epochs": None, "max_train_steps": None}

    @staticmethod
    def update() -> "Update":
        from grpo_core.objectives.grpo_update import UPDATE

        return UPDATE

    def evaluate(self, version: int, workers: Workers) -> Metrics:
        return workers.sample_held_out(version)

    def summary(self, metrics: Mapping[str, float]) -> str:
        return f"reward {metrics['unfiltered_scores']:.2f}, {metrics[self.speed_metric]:,.0f} tokens/s"


class Evaluation(Grpo):
    """The evaluation that GRPO would begin with, and no step. The model may be any that an engine serves."""

    def __init__(self, config: RunConfig, inputs: Inputs, folder: RunFolder, origin: Origin | None) -> None:
        super().__init__(config, inputs, folder, origin)
        self.total_steps = 0

    def evaluates_at_start(self) -> bool:
        return True


def count_episodes(config: RunConfig, num_prompts: int) -> int:
    """A GRPO run's `total_episodes`. It ends at the first of the limits that were given."""
    options, each = config.supervised, config.sampling.num_unique_prompts_rollout
    steps = [options.max_train_steps, math.ceil((options.num_train_epochs or 0) * num_prompts / each)]
    given = [config.run.total_episodes, *(count * config.sizes.samples_per_step for count in steps if count)]
    usual = max(LEAST_STEPS, math.ceil(num_prompts / each)) * config.sizes.samples_per_step
    return min(filter(None, given), default=usual)


def _check_no_lone_tokens(sources: Sequence[Source], prompts: PromptSet) -> None:
    for source, cached in zip(sources, prompts.cached_sources, strict=False):  # an evaluation trains on none
        if places := cached.one_token_places():
            raise InputError(
                f"{source.name}, {places[0]}: this release of vLLM would answer a prompt of one token from "
                "another sample's recurrent state. Lengthen such prompts, or install vLLM 0.32."
            )
