"""Which way a run takes on a GPU."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import tiny

from grpo_core import InputError, RunConfig
from grpo_core.cluster.planner import Planner
from grpo_core.models.shape import ModelShape
from grpo_core.planning.hardware import GIB, Gpu, Hardware
from grpo_core.planning.memory import EngineSizes, Way
from grpo_core.planning.plan import plan


def qwen3(width, mlp, layers, heads, is_tied):
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128}
    return ModelShape.of(SimpleNamespace(**sizes, vocab_size=151_936, tie_word_embeddings=is_tied))


SMALL, MEDIUM, LARGE = (
    qwen3(2048, 6144, 28, 16, True),
    qwen3(2560, 9728, 36, 32, True),
    qwen3(4096, 12_288, 36, 32, False),
)
LENGTHS = {"max_prompt_token_length": 256, "response_length": 3072}


def on(gib, shape=SMALL, gpus=1, host_gib=None, setbacks=0, **settings):
    hardware = Hardware(gpus, Gpu(int(gib * GIB)), host_gib and host_gib * GIB)
    return plan(RunConfig().with_settings(LENGTHS | settings), shape, hardware, setbacks=setbacks)


def test_with_room_to_spare_nothing_is_offloaded_or_recomputed():
    planned = on(80, response_length=512)
    assert (planned.way, planned.rows.share_kept) == (Way(), 1)


def test_the_engine_is_compiled_only_where_that_repays_its_start():
    short, long = {"total_episodes": 3 * 128}, {"total_episodes": 3000 * 128}
    assert on(80, **long).compiles_engine and not on(80, **short).compiles_engine
    assert on(80, **short, rollout="agent.py").compiles_engine
    assert on(80, **short, vllm_compile=True).compiles_engine
    assert not on(80, **long, vllm_compile=False).compiles_engine


def test_grouped_decoding_shortens_the_planned_step_only_where_it_runs():
    long, short = ({"max_prompt_token_length": tokens, "response_length": 256} for tokens in (2048, 8))
    grouped, plain = on(80, **long), on(80, **long, vllm_grouped_decode=False)
    assert grouped.decodes_in_groups and not plain.decodes_in_groups
    assert grouped.step_seconds < plain.step_seconds
    assert not on(80, **long, engine="builtin").decodes_in_groups
    assert (
        on(80, **short, vllm_grouped_decode=True).decodes_in_groups and not on(80, **short).decodes_in_groups
    )


def test_an_fp8_cache_needs_half_the_room():
    few = {"num_unique_prompts_rollout": 2, "async_steps": 0}
    halved = on(140, **few, vllm_kv_cache_dtype="fp8").engine.cache_bytes
    assert 2 * halved == pytest.approx(on(140, **few).engine.cache_bytes)


def test_rows_grow_into_the_memory_that_the_cache_does_not_need():
    def tokens(gib, **settings):
        plain = dict.fromkeys(
            ("offload_optimizer", "vllm_enable_sleep_mode", "gradient_checkpointing"), False
        )
        return on(gib, **plain, **settings).rows.tokens

    assert (
        4096
        == tokens(56)
        < tokens(80, response_length=256)
        < tokens(80, gpus=2)
        < tokens(140, gpus=2)
        == 16_384
    )
    assert tokens(80, pack_length=5000) == 5000 and tokens(80, compile_model=False) == 4096


@pytest.mark.parametrize("seed", range(12))
def test_a_plan_fits_or_says_so_and_keeps_what_the_user_set(seed):
    draw = random.Random(seed)
    forced = ("offload_optimizer", "vllm_enable_sleep_mode", "gradient_checkpointing")
    settings = {name: draw.choice([None, True, False]) for name in forced} | {"use_peft": draw.random() < 0.5}
    shape, host = draw.choice([SMALL, MEDIUM, LARGE]), draw.choice([32, 128])
    plans = {gib: on(gib, shape, host_gib=host, **settings) for gib in (12, 22, 40, 80, 140)}

    for gib, planned in plans.items():
        assert bool(planned.misfit) == (planned.gpu_bytes > gib * GIB)
        assert settings["offload_optimizer"] in (None, planned.way.offloads_optimizer)
        assert settings["vllm_enable_sleep_mode"] in (None, planned.way.takes_turns)
        assert planned.rows.share_kept == {True: 0, False: 1}.get(
            settings["gradient_checkpointing"], planned.rows.share_kept
        )
        if not planned.way.takes_turns:
            assert planned.learner_bytes + planned.engine_bytes <= planned.gpu_bytes
    fits = [not planned.misfit for planned in plans.values()]
    assert fits == sorted(fits)


def test_host_memory_limits_what_is_offloaded():
    assert on(80, LARGE, host_gib=128).way.offloads_optimizer and not on(80, LARGE, host_gib=128).misfit
    assert "64 GiB of host memory" in on(80, LARGE, host_gib=64).misfit
    assert not on(80, LARGE, host_gib=64, optimizer_type="adamw_8bit").misfit


def test_frozen_weights_that_do_not_fit_twice_are_on_the_gpu_once():
    planned = on(22, MEDIUM, use_peft=True, max_prompt_token_length=7680, response_length=512)
    assert planned.way.takes_turns and planned.way.parks_weights and not planned.misfit
    assert "asleep" in str(planned)


def test_a_row_holds_a_whole_group_of_a_long_prompt_even_if_more_must_be_recomputed():
    lengths = {"max_prompt_token_length": 7680, "response_length": 512, "num_samples_per_prompt_rollout": 8}
    rows = on(22, MEDIUM, use_peft=True, **lengths).rows
    assert rows.tokens == 7680 + 8 * 512 and rows.share_kept < 0.5


def test_each_time_that_memory_runs_out_the_plan_gets_leaner_until_it_cannot():
    planner = Planner(lambda setbacks: on(80, setbacks=setbacks))
    assert not planner.take_leaner_way("A process died, because its node was low on memory.")
    peaks = [planner.plan.gpu_bytes]
    while planner.take_leaner_way("CUDA out of memory."):
        peaks.append(planner.plan.gpu_bytes)
    assert len(peaks) > 5 and peaks == sorted(peaks, reverse=True) and peaks[-1] < 20 * GIB


def test_an_engine_decodes_no_more_samples_than_it_has_recurrent_states_for():
    hf = tiny.model("olmo-hybrid").config
    hf.linear_key_head_dim = hf.linear_value_head_dim = 1024
    shape = ModelShape.of(hf)
    assert shape.state_per_sample > 4 * 1024 * 1024 * 4
    memory = on(80, shape, vllm_gpu_memory_utilization=0.05).engine
    assert 1 < memory.max_samples == memory.cache_bytes // shape.state_per_sample < 512
    assert on(80, shape, gpus=2).engine.max_samples == 512


@pytest.mark.parametrize("four_bits", [False, True])
def test_vllm_finds_its_share_free_even_if_it_starts_after_the_learner(four_bits):
    lengths = {"max_prompt_token_length": 7680, "response_length": 512}
    planned = on(22, LARGE if four_bits else MEDIUM, use_peft=True, load_in_4bit=four_bits, **lengths)
    parked_learner, own_context = 2.1, 0.7  # GiB, as measured
    assert planned.way.parks_weights
    assert planned.engine.utilization * 22 < 22 - parked_learner - own_context


def test_an_engine_with_its_own_gpu_leaves_room_for_what_vllm_does_not_measure():
    def outside_its_share(gib):
        return gib * (1 - on(gib, gpus=2, use_peft=True).engine.utilization)

    assert outside_its_share(12) > 2 and outside_its_share(80) == pytest.approx(8)
    assert on(80, gpus=2, vllm_gpu_memory_utilization=0.95).engine.utilization == 0.95


def test_an_engines_adapters_and_the_built_in_engines_whole_weights_are_counted():
    def engine_gib(**settings):
        config = RunConfig().with_settings({"use_peft": True, "load_in_4bit": True} | settings)
        return EngineSizes(config, LARGE, 2).weights / GIB

    assert engine_gib(lora_r=256) > engine_gib(lora_r=16) + 1.8  # as vLLM lays them out
    assert engine_gib(engine="builtin") == 2 * LARGE.parameters / GIB


def test_an_engine_leaves_room_for_the_learner_to_merge_a_stack_of_experts():
    stack = 128 * 1536 * 2048
    mixture = replace(LARGE, in_olmo_core=False, block_parameters=stack * 3 // 2)
    planned = on(32, mixture, use_peft=True)
    assert planned.way.parks_weights
    assert planned.gpu_bytes - planned.engine_bytes > GIB + 2 * 4 * stack


def test_a_card_without_bfloat16_computes_in_float32():
    old = Hardware(1, Gpu(15 * GIB, 7, "Tesla T4"))
    assert plan(RunConfig(), SMALL, old).dtype == "float32"
    assert plan(RunConfig(), SMALL, Hardware(1, Gpu(22 * GIB, 8, "NVIDIA L4"))).dtype == "bfloat16"
    with pytest.raises(InputError, match=r"--model_dtype bfloat16 .* Tesla T4"):
        plan(RunConfig().with_settings({"model_dtype": "bfloat16"}), SMALL, old)


@pytest.mark.parametrize("setting", [{"vllm_kv_cache_dtype": "fp8"}, {"vllm_grouped_decode": True}])
def test_what_needs_bfloat16_is_refused_on_a_card_without_it(setting):
    config = RunConfig().with_settings(setting)
    assert plan(config, SMALL, Hardware(1)).dtype == "bfloat16"
    with pytest.raises(InputError, match=rf"--{min(setting)} .*needs bfloat16 .* Tesla T4"):
        plan(config, SMALL, Hardware(1, Gpu(15 * GIB, 7, "Tesla T4")))


def test_the_shape_counts_the_parameters():
    model = tiny.model("qwen3")
    assert ModelShape.of(model.config).parameters == pytest.approx(model.num_parameters(), rel=0.01)
