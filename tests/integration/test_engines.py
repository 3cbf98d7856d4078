"""The contract that every engine meets. vLLM is the real one: on a GPU if there is one, else on the CPU."""

import asyncio
import json
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import tiny
from support.engines import DEVICE, ON_GPU, PROMPT, Rig
from transformers import AutoModelForCausalLM

from grpo_core.common.errors import ProcessLost
from grpo_core.common.rollouts import Sample
from grpo_core.config.hardware import EngineConfig
from grpo_core.engines.builtin import BuiltinEngine
from grpo_core.engines.interface import EngineSpec, Request
from grpo_core.engines.vllm.early_process import EarlyProcess
from grpo_core.learner.backends.olmo_core.policy import OlmoPolicy
from grpo_core.learner.conversion import load_pretrained
from grpo_core.models.source import ModelSource
from grpo_core.planning.memory import EngineMemory

pytestmark = pytest.mark.slow

TOLERANCE = 0.1 if ON_GPU else 1e-4  # mean gap in nats; stale weights give more than 1
WIDE_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}  # of 64 values, as grouped decoding needs


@pytest.fixture(
    scope="module",
    params=[
        ("builtin", "llama-tied"),
        ("builtin", "olmo3-sliding"),
        ("builtin", "olmo-hybrid"),
        ("builtin", "qwen3.5"),
        pytest.param(("vllm", "olmo-hybrid"), marks=pytest.mark.gpu),
        ("vllm", "qwen2-tied"),
        pytest.param(("vllm", "olmo3-sliding"), marks=pytest.mark.long),
        pytest.param(("grouped", "olmo3-sliding"), marks=pytest.mark.gpu),
        pytest.param(("uncompiled", "olmo3-sliding"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def started(request, tmp_path_factory, importing_vllm):
    kind, variant = request.param
    heads = WIDE_HEADS if kind in ("grouped", "uncompiled") else {}
    folder = tiny.save(tiny.model(variant, head_scale=1.5, **heads), tmp_path_factory.mktemp("engine"))
    ignored = {
        "do_sample": True,
        "top_k": 1,
        "temperature": 0.1,
        "max_new_tokens": 2,
        "repetition_penalty": 2.0,
    }
    Path(folder, "generation_config.json").write_text(json.dumps(ignored | {"eos_token_id": [1, 5, 6, 7]}))
    spec = EngineSpec(folder, "bfloat16" if ON_GPU else "float32", max_length=512, max_samples=64, top_k=5)
    spec, source = replace(spec, is_recurrent=variant in tiny.HYBRIDS), ModelSource(folder)
    policy = OlmoPolicy(source.hf_config())
    policy.init_weights(device=torch.device("cpu"))

    async def build():
        if kind == "builtin":
            return BuiltinEngine(spec, DEVICE)
        early = EarlyProcess()
        from grpo_core.engines.vllm.engine import VllmEngine

        # Grouped decoding must hold inside CUDA graphs.
        config = EngineConfig(vllm_enforce_eager=kind == "vllm", vllm_grouped_decode=kind != "vllm")
        memory = EngineMemory(0.02, 2**26, sleeps=ON_GPU)
        with early.standing_in():
            chosen = replace(spec, compiles=kind != "uncompiled", decodes_in_groups=kind != "vllm")
            engine = VllmEngine(chosen, config, memory)
        await engine.warm_up()
        assert psutil.Process(early._process.pid).name().startswith("VLLM::EngineCor")
        assert await engine.warnings() == []  # so a grouped engine has taken the grouped path
        return engine

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    with importing_vllm() as patch:
        # NCCL refuses two ranks on one GPU unless it takes them for different machines.
        patch.setenv("NCCL_HOSTID", "engine")
        engine = asyncio.run_coroutine_threadsafe(build(), loop).result()
    yield Rig(engine, loop, source, policy)
    engine.close()
    loop.call_soon_threadsafe(loop.stop)


@pytest.fixture
def rig(started):
    load_pretrained(started.policy, started.source)
    started.connect("cpu")
    started.sync()
    return started


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_logprobs_are_the_learners_at_any_temperature(rig, temperature):
    completions = rig.generate(temperature=temperature)
    assert rig.gap(completions, temperature=temperature) < TOLERANCE
    assert rig.gap(completions, temperature=temperature * 3) > 2 * TOLERANCE


def test_prompts_of_different_lengths_can_share_a_batch(rig):
    # vLLM 0.26 does not clear a recurrent layer's state for a prompt of one token.
    shortest = 2 if rig.policy.family.delta_net and not isinstance(rig.engine, BuiltinEngine) else 1
    prompts = [PROMPT[:length] for length in (shortest, 7, 90, 200)]
    pending = [rig.start(rig.engine.generate(Request(p, 3, 20, stop_token_ids=(3, 4, 5)))) for p in prompts]
    for prompt, group in zip(prompts, pending, strict=True):
        assert rig.gap(group.result(120), prompt) < TOLERANCE


def test_the_models_generation_config_has_no_effect(rig):
    completions = rig.generate(samples=8, max_tokens=30)
    assert [(len(c.tokens_T), c.finish_reason) for c in completions] == [(30, "length")] * 8
    assert len({c.tokens_T.tobytes() for c in completions}) > 4


def test_tokens_are_drawn_with_the_probabilities_reported(rig):
    completions = rig.generate(samples=400, max_tokens=1)
    tokens = [c.tokens_T[0] for c in completions]
    for token, probability in {c.tokens_T[0]: np.exp(c.logprobs_T[0]) for c in completions}.items():
        assert abs(tokens.count(token) - 400 * probability) < 5 * np.sqrt(400 * probability) + 2


def test_a_stop_token_ends_the_response_and_stays_in_it(rig):
    stops = tuple(range(0, len(tiny.VOCABULARY), 3))
    completions = rig.generate(samples=16, max_tokens=4, stop_token_ids=stops)
    for completion in completions:
        assert not np.isin(completion.tokens_T[:-1], stops).any()
        assert (completion.finish_reason == "stop") == (completion.tokens_T[-1] in stops)
        assert len(completion.tokens_T) == len(completion.logprobs_T) == len(completion.policy_versions_T)
    assert "stop" in {completion.finish_reason for completion in completions}


def test_a_stop_string_of_several_tokens_ends_the_response_and_stays_in_it(rig):
    letters = tiny.VOCABULARY[13:39]
    stops = tuple(a + b for a in letters[:12] for b in letters)
    completions = rig.generate(samples=8, max_tokens=40, temperature=2.0, stop_strings=stops)
    stopped = [c for c in completions if c.finish_reason == "stop"]
    assert stopped
    for completion in stopped:
        texts = ["".join(tiny.VOCABULARY[t] for t in completion.tokens_T[:end]) for end in (None, -1)]
        assert [any(stop in text for stop in stops) for text in texts] == [True, False]
        assert len(completion.logprobs_T) == len(completion.tokens_T)


def test_a_small_top_p_leaves_only_the_likeliest_token(rig):
    completions = rig.generate(max_tokens=1, samples=16, top_p=0.01)
    assert len({c.tokens_T[0] for c in completions}) == 1


@pytest.mark.parametrize("transport", ["cpu", "broadcast", pytest.param("ipc", marks=pytest.mark.gpu)])
def test_logprobs_follow_a_large_weight_change_even_on_a_cached_prompt(rig, transport):
    if ON_GPU and transport != "cpu" and isinstance(rig.engine, BuiltinEngine):
        pytest.skip("this engine is in the sender's process, and GPU transports join two")
    rig.connect(transport)
    before = rig.generate(PROMPT)
    rig.scramble()

    rig.sync()

    after = rig.generate(PROMPT)
    assert rig.gap(before, PROMPT) > 0.5
    assert rig.gap(after, PROMPT) < TOLERANCE
    assert {version for c in after for version in c.policy_versions_T} == {rig.engine.version}


def test_an_engine_answers_pings_and_lives_on_when_another_never_joins_the_broadcast(rig):
    if ON_GPU and isinstance(rig.engine, BuiltinEngine):
        pytest.skip("this engine is in the sender's process, and GPU transports join two")
    rig.absent = Future()
    with ThreadPoolExecutor(1) as pool:
        connecting = pool.submit(rig.connect, "broadcast", (1, 1))
        time.sleep(0.3)
        try:
            rig.start(rig.engine.check()).result(20)
        finally:
            rig.absent.set_exception(ConnectionError("it died"))
        with pytest.raises(ConnectionError, match="it died"):
            connecting.result(20)

    rig.connect("broadcast")
    rig.scramble()
    rig.sync()
    assert rig.gap(rig.generate()) < TOLERANCE


@pytest.mark.parametrize("part", ["embeddings", "lm_head.norm", "lm_head.w_out"])
def test_the_weights_outside_the_blocks_are_synced(rig, part):
    if part == "lm_head.w_out" and rig.policy.tie_word_embeddings:
        part = "embeddings"
    before = rig.generate()
    rig.scramble(part)
    rig.sync()
    assert rig.gap(before) > 2 * TOLERANCE
    assert rig.gap(rig.generate()) < TOLERANCE


def flatten_the_head(rig):
    """Every token sampled under these weights has the same, known logprob."""
    rig.policy.lm_head.norm.weight.data.fill_(-1 if rig.policy.family.gated else 0)  # a scale of 0
    return -np.log(len(tiny.VOCABULARY))


def start_a_long_request(rig):
    long = rig.start(rig.engine.generate(Request(PROMPT[:5], 2, 500)))
    rig.generate(samples=1, max_tokens=3)  # once this is back, the long one is under way
    return long


def test_running_requests_go_on_under_new_weights_and_each_token_knows_which(rig):
    old = rig.engine.version
    flat = flatten_the_head(rig)
    long = start_a_long_request(rig)

    rig.sync()

    for completion in long.result(120):
        versions, is_flat = completion.policy_versions_T, np.isclose(completion.logprobs_T, flat, atol=1e-5)
        assert (versions[0], versions[-1]) == (old, old + 1)
        assert is_flat[versions > old].all()
        assert not is_flat[versions == old].any()


def test_sleep_aborts_no_sample_and_the_engine_wakes_with_the_new_weights(rig):
    old, long = rig.engine.version, start_a_long_request(rig)
    for _ in range(2):  # as when the learner trains on several steps in a row
        rig.start(rig.engine.sleep(False)).result(120)
    held = rig.start(rig.engine.generate(Request(PROMPT[:10], 2, 12)))
    rig.sync()
    assert all(
        (len(c.tokens_T), *c.policy_versions_T[[0, -1]]) == (500, old, old + 1) for c in long.result(120)
    )
    assert rig.gap(long.result(), PROMPT[:5]) < TOLERANCE and rig.gap(held.result(120)) < TOLERANCE

    rig.start(rig.engine.sleep(False)).result(120)
    held = rig.start(rig.engine.generate(Request(PROMPT[:10], 2, 12)))
    rig.scramble()
    rig.sync()
    assert rig.gap(held.result(120)) < TOLERANCE


def test_the_next_update_tells_how_long_running_requests_were_paused(rig):
    long = start_a_long_request(rig)
    rig.start(rig.engine.begin_update(False)).result(120)
    time.sleep(0.2)
    interrupted = rig.start(rig.engine.finish_update(rig.engine.version + 1)).result(120)
    long.result(120)

    after, idle = rig.sync(), rig.sync()

    assert after.pause_seconds >= 0.2
    assert idle.pause_seconds is None
    assert interrupted.tokens < after.tokens == idle.tokens


def test_with_drain_running_requests_finish_under_the_old_weights(rig):
    old = rig.engine.version
    long = start_a_long_request(rig)
    rig.sync(drain=True)
    assert {version for c in long.result(120) for version in c.policy_versions_T} == {old}


def test_nothing_is_served_during_an_update_which_can_be_begun_again(rig):
    flat = flatten_the_head(rig)
    rig.start(rig.engine.begin_update(False)).result(120)
    held = rig.start(rig.engine.generate(Request(PROMPT[:5], 1, 2)))
    with pytest.raises(TimeoutError):
        held.result(0.3)

    rig.sync()

    np.testing.assert_allclose(held.result(120)[0].logprobs_T, flat, atol=1e-5)


def test_vllm_caches_prefixes_unless_told_not_to(model_folder):
    from grpo_core.engines.vllm.engine import engine_arguments

    def caches(**settings):
        spec = EngineSpec(model_folder("llama"), "float32", 64, 64)
        return engine_arguments(spec, EngineConfig(**settings), EngineMemory(0.1)).enable_prefix_caching

    assert caches() and not caches(vllm_enable_prefix_caching=False)


def test_an_untested_release_of_vllm_keeps_its_own_scheduler_and_worker(tmp_path, importing_vllm):
    with importing_vllm() as patch:
        from grpo_core.engines.vllm.engine import engine_arguments

        def arguments(release):
            patch.setattr("grpo_core.engines.vllm.releases.version", lambda _: release)
            spec = EngineSpec(str(tmp_path), "float32", 64, 64)
            return engine_arguments(spec, EngineConfig(), EngineMemory(0.1))

        assert arguments("0.32.1").scheduler_cls == "grpo_core.engines.vllm.scheduler.build"
        for release in ("0.27.0", "0.33.0", "0.320.0"):
            assert (arguments(release).scheduler_cls, arguments(release).worker_cls) == (None, "auto")


@pytest.mark.long
def test_an_early_process_ends_if_it_is_not_used_and_is_missed_if_it_dies(importing_vllm):
    with importing_vllm():
        unused, killed = EarlyProcess(), EarlyProcess()
        killed._process.kill()
        with pytest.raises(ProcessLost), killed.standing_in():
            pass
        with unused.standing_in():
            from vllm.model_executor.models import registry

            assert registry._run_in_subprocess(os.getpid) == unused._process.pid
    unused._process.join(120)
    assert unused._process.exitcode == 0


@pytest.mark.long
def test_vllm_can_name_an_early_process_whose_first_variable_has_changed(importing_vllm):
    def rename():
        from vllm.utils.system_utils import set_process_title

        os.environ[next(iter(os.environ))] += ""
        set_process_title("Named")

    with importing_vllm():
        early = EarlyProcess()
        with early.standing_in():
            from vllm.model_executor.models import registry

            registry._run_in_subprocess(rename)
            assert psutil.Process(early._process.pid).name() == "VLLM::Named"


FULL, SLIDING = "full_attention", "sliding_attention"


@pytest.mark.parametrize(
    ("family", "stored", "window"),
    [
        ("olmo3", {"layer_types": [SLIDING, FULL], "sliding_window": 6}, 6),
        ("olmo3", {"layer_types": [FULL, FULL], "sliding_window": 6}, None),
        ("olmo3", {"layer_types": [FULL, FULL]}, None),  # its class has a default window
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 2, "sliding_window": 6}, None),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 6}, 6),
        ("llama", {"sliding_window": 6}, None),
        ("mistral", {"sliding_window": 6}, 6),
    ],
)
def test_vllm_is_told_of_a_window_only_if_a_layer_has_it(family, stored, window, tmp_path, importing_vllm):
    named = {"model_type": family, "architectures": [f"{family.title()}ForCausalLM"], "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(named | {"tie_word_embeddings": False} | stored))
    with importing_vllm():
        from vllm.transformers_utils.config import get_config

        from grpo_core.engines.vllm.engine import engine_arguments

        spec = EngineSpec(str(tmp_path), "float32", 64, 64)
        overrides = engine_arguments(spec, EngineConfig(), EngineMemory(0.1)).hf_overrides
        assert get_config(tmp_path, False, hf_overrides_kw=overrides).sliding_window == window


@pytest.mark.long
def test_grouped_decoding_warns_if_no_layer_can_use_it(tmp_path, importing_vllm):
    """On a GPU the short windows are the reason, and on a CPU the attention backend is."""
    model = tiny.model("olmo3-sliding", **WIDE_HEADS)
    model.config.layer_types = ["sliding_attention"] * model.config.num_hidden_layers
    spec = EngineSpec(tiny.save(model, tmp_path), "bfloat16" if ON_GPU else "float32", 512, 64)
    spec = replace(spec, decodes_in_groups=True)

    async def warnings():
        from grpo_core.engines.vllm.engine import VllmEngine

        config = EngineConfig(vllm_enforce_eager=True, vllm_grouped_decode=True)
        with closing(VllmEngine(spec, config, EngineMemory(0.02, 2**26))) as engine:
            await engine.warm_up()
            return await engine.warnings()

    with importing_vllm():
        (warning,) = asyncio.run(warnings())
    assert warning.startswith("vllm_grouped_decode may change nothing")


def test_the_builtin_engine_seeds_each_sample(model_folder):
    async def tokens(*seeds):
        engine = BuiltinEngine(EngineSpec(model_folder("llama"), "float32", 64, 64), torch.device("cpu"))
        requests = [replace(Request(PROMPT[:5], 3, 10), seed=(seed,)) for seed in seeds]
        groups = await asyncio.gather(*map(engine.generate, requests))
        return [[c.tokens_T.tolist() for c in group] for group in groups]

    (alone,), (other, together) = asyncio.run(tokens(1)), asyncio.run(tokens(2, 1))
    assert alone == together != other


def test_top_tokens_are_the_models_likeliest_at_each_token_in_the_loss(rig):
    rig.generate(PROMPT[:200])  # a cached prefix must not hide its positions
    model = AutoModelForCausalLM.from_pretrained(rig.source.folder())
    mask_T = np.arange(len(PROMPT) - 3) % 4 > 0
    sample = Sample(0, PROMPT[:3], PROMPT[3:], np.zeros(len(mask_T), np.float32), mask_T, 0)

    tokens_TK, logprobs_TK = rig.start(rig.engine.top_tokens(sample)).result(120)

    expected_TV = tiny.all_logprobs(model, sample.prompt_P, sample.response_T).detach().numpy()[mask_T]
    assert np.abs(logprobs_TK - np.sort(expected_TV)[:, :-6:-1]).mean() < TOLERANCE
    assert np.abs(logprobs_TK - np.take_along_axis(expected_TV, tokens_TK, 1)).mean() < TOLERANCE
