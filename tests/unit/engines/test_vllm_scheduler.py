"""Our scheduler does what vLLM's own does, also when it runs ahead, which it never does on a CPU."""

import itertools
import math
import random
from collections import defaultdict

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def config(model_folder, importing_vllm):
    with importing_vllm():
        from support.scheduling import vllm_config

        return vllm_config(model_folder("qwen2-tied"), max_length=256)


def play(driver, seed):
    """Groups of samples, paused at times and some aborted, in too small a cache. Checks each token's slot."""
    from support.scheduling import BLOCK
    from vllm.v1.core.sched.interface import PauseState
    from vllm.v1.request import RequestStatus

    rng, scheduler = random.Random(seed), driver.scheduler
    for group in range(12):
        prompt = rng.choices(range(100), k=rng.choice([1, 15, 16, 17, 40]))
        for index in range(4):
            stop = ["never"] if group == 3 else []
            stop_ids = list(range(1000))
            driver.add(
                f"{group}-{index}", prompt, max_tokens=rng.randint(1, 120), stop=stop, stop_token_ids=stop_ids
            )
    tokens, logprobs, messages, ended = defaultdict(list), defaultdict(list), defaultdict(int), set()
    preemptions = split_prompts = steps = idle_steps = most_steps = 0
    while idle_steps < 3:  # to hear of the last that finished
        idle_steps = 0 if scheduler.has_requests() else idle_steps + 1
        steps += 1
        assert steps < 5000
        if steps == 20:
            scheduler.finish_requests(["0-0", "3-1", "11-2"], RequestStatus.FINISHED_ABORTED)
        scheduler.set_pause_state(PauseState.PAUSED_ALL if steps % 37 in (5, 6, 7) else PauseState.UNPAUSED)
        scheduled, outputs = driver.step()
        most_steps = max(most_steps, 1 + getattr(scheduled, "further_steps", 0))
        scheduler.set_pause_state(PauseState.UNPAUSED)  # or it would say that it has no requests
        split_prompts += any(request.is_prefill_chunk for request in scheduler.running)
        preemptions += any(request.num_preemptions for request in scheduler.running)
        for request in scheduler.running:
            last = (request.num_computed_tokens - 1) // BLOCK
            assert all(ids[last] for ids in scheduler.kv_cache_manager.get_block_ids(request.request_id))
        for output in outputs:
            tokens[output.request_id] += output.new_token_ids
            if output.new_logprobs is not None:
                logprobs[output.request_id] += output.new_logprobs.logprobs[:, 0].tolist()
                messages[output.request_id] += 1
            if output.finish_reason is not None:
                ended.add(output.request_id)
    assert preemptions
    assert split_prompts or scheduler.max_num_scheduled_tokens > 100
    assert scheduler.kv_cache_manager.usage == 0
    return (
        {name: (tokens[name], logprobs[name]) for name in ended - {"0-0", "3-1", "11-2"}},
        messages,
        most_steps,
    )


@pytest.mark.parametrize(
    ("seed", "step_tokens", "steps"), [(0, 8192, 1), (1, 8192, 16), (2, 23, 8), (3, 15, 3)]
)
@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("ahead", [False, True])
def test_samples_are_the_same_as_under_vllms_scheduler(
    config, monkeypatch, ahead, window, seed, step_tokens, steps
):
    from support.scheduling import Driver

    from grpo_core.engines.vllm import scheduler as ours

    # Rounds seem now quick and now slow, so their steps change, and prompts sometimes wait.
    seconds = random.Random(seed).choices([1e-5, 0.02, 1.0], [8, 2, 1], k=5000)
    monkeypatch.setattr(ours, "monotonic", itertools.accumulate(seconds).__next__)
    monkeypatch.setattr(ours, "NEARLY_FULL", 0.01)
    plain = Driver(ours.AsyncScheduler if ahead else ours.Scheduler, config, 40, window, step_tokens)
    expected, *_ = play(plain, seed)
    lean = Driver(
        ours.LeanAsyncScheduler if ahead else ours.LeanScheduler, config, 40, window, step_tokens, steps
    )
    samples, messages, most_steps = play(lean, seed)

    assert samples == expected and len(samples) == 45
    assert most_steps == steps
    for name, (tokens, logprobs) in samples.items():
        assert logprobs == [-token for token in tokens]
        has_stop_strings = name.startswith("3-")
        assert (
            messages[name] == len(tokens)
            if has_stop_strings
            else messages[name] <= math.ceil(len(tokens) / ours.HELD_TOKENS)
        )
    assert not lean.scheduler._held and not lean.scheduler._streamed


@pytest.mark.parametrize(
    ("samples", "step_seconds", "steps", "prompts_wait"),
    [(64, 0.001, 16, True), (64, 0.0036, 6, False), (64, 0.1, 4, False), (48, 0.0005, 16, False)],
)
def test_rounds_are_longer_and_prompts_are_rarer_only_where_python_would_be_the_limit(
    config, monkeypatch, samples, step_seconds, steps, prompts_wait
):
    from support.scheduling import Driver
    from vllm.v1.request import RequestStatus

    from grpo_core.engines.vllm import scheduler as ours

    monkeypatch.setattr(config.scheduler_config, "max_num_seqs", 64)
    monkeypatch.setattr(config.model_config, "max_model_len", 1024)
    monkeypatch.setattr(ours, "monotonic", lambda: step_seconds * sum(rounds[:-1]))  # a round behind
    driver, rounds, with_prompts = Driver(ours.LeanAsyncScheduler, config, 2000, steps=16), [], []
    ids = map(str, itertools.count())
    for _ in range(20):  # in each, one sample leaves and another comes
        oldest = [request.request_id for request in driver.scheduler.running[:1]]
        driver.scheduler.finish_requests(oldest, RequestStatus.FINISHED_ABORTED)
        while len(driver.scheduler.requests) < samples:
            driver.add(next(ids), [1, 2], max_tokens=1000)
        scheduled, _ = driver.step()
        rounds.append(1 + scheduled.further_steps)
        with_prompts.append(bool(scheduled.scheduled_new_reqs))

    assert rounds[-10:] == [steps] * 10
    assert sum(with_prompts[-10:]) == (5 if prompts_wait else 10)


def test_a_reply_is_one_frame_however_long_the_sample(config):
    """vLLM 0.26 may overwrite the first of several frames while it is being sent."""
    from support.scheduling import Driver
    from vllm.v1.serial_utils import MsgpackEncoder

    from grpo_core.engines.vllm import scheduler as ours

    driver = Driver(ours.LeanAsyncScheduler, config, 100, steps=ours.DECODE_STEPS)
    driver.add("long", [0], max_tokens=200)
    outputs = [output for _ in range(205) for output in driver.step()[1]]

    assert outputs[-1].finished
    assert len(MsgpackEncoder().encode(outputs)) == 1


@pytest.mark.parametrize("ahead", [False, True])
def test_a_later_turn_reuses_the_blocks_of_an_earlier_response(config, ahead):
    from support.scheduling import Driver

    from grpo_core.engines.vllm import scheduler as ours

    driver = Driver(
        ours.LeanAsyncScheduler if ahead else ours.LeanScheduler, config, 100, steps=8 if ahead else 1
    )
    driver.add("first", prompt := list(range(10)), max_tokens=40)
    response = [token for _ in range(45) for output in driver.step()[1] for token in output.new_token_ids]
    driver.add("second", [*prompt, *response, 7], max_tokens=1)

    assert driver.step()[0].num_scheduled_tokens == {"second": 51 - 48}
