"""An episode's tokens: exactly those sampled, joined as the template would, with the rest masked."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import tiny
from support.episodes import (
    CHANNELS,
    END,
    QUESTION,
    Stage,
    chat_tokenizer,
    hermes,
    info,
    outputs,
    own_folder,  # noqa: F401
)
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpo_core.algorithm.filters import filter_group
from grpo_core.algorithm.metrics import batch_metrics, evaluation_metrics
from grpo_core.common.errors import InputError, ProcessLost
from grpo_core.common.rollouts import Group, Score, Slot
from grpo_core.config.algorithm import FilterConfig
from grpo_core.config.named_templates import NAMED_TEMPLATES
from grpo_core.learner.packing import collate, row_length
from grpo_core.sampling.chat import Chat, ChatSpec
from grpo_core.sampling.episode import EpisodeRunner
from grpo_core.sampling.producer import GroupProducer
from grpo_core.store.schema import to_table, trained_samples

ECHO = {"code": "def echo(text: str): return text", "tools": ["mine.py:echo"]}
PARROT = {"code": "class Parrot:\n def respond(self, text): return 'again'", "tools": ["mine.py:Parrot"]}
# As Qwen's does, this gathers a turn's results into one turn of the user's.
GATHERING = (
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "{{ '<|im_start|>user' if loop.previtem.role != 'tool' }}"
    "{{ '\\n<tool_response>\\n' + m.content + '\\n</tool_response>' }}"
    "{{ '<|im_end|>\\n' if loop.last or loop.nextitem.role != 'tool' }}"
    "{% else %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endif %}"
    "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
# As Llama 3's does, this writes a result as JSON.
QUOTING = (
    "{% for m in messages %}{{ '<|im_start|>' + ('ipython' if m.role == 'tool' else m.role) + '\\n\\n' }}"
    "{{ m.content | tojson if m.role == 'tool' else m.content | trim }}{{ eos_token }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n\\n' if add_generation_prompt }}"
)


def scored(stage, completions):
    scores = tuple(Score(float(i)) for i in range(len(completions)))
    return filter_group(Group(Slot(0, 0), stage.prompts[0], tuple(completions), scores), FilterConfig())


def test_a_prompt_with_no_tools_is_one_request_passed_on_as_it_is():
    stage = Stage(**ECHO, rows=[{"tools": []}, {}])
    first, _ = stage.rollout(["<echo>a</echo>"], ["b"])
    (request,) = stage.requests
    assert (request.samples, request.stop_strings) == (2, ())
    assert first.tool_info is None and first.loss_mask_T is None


def test_sampled_ids_reach_the_next_turn_and_the_learner_and_tool_output_does_not():
    stage = Stage(**ECHO)
    encode = stage.tokenizer.encode
    first, last = encode("h") + encode("i<echo>x</echo>"), encode(f"ok{END}")
    assert encode(stage.tokenizer.decode(first)) != first
    shown = encode("<output>\nx\n</output>\n")

    episode, other = stage.rollout([first, last], [last])

    opening, second = stage.requests
    assert (opening.samples, opening.stop_strings) == (2, ("</echo>",))
    assert second.prompt_P.tolist() == [*stage.prompts[0].tokens_P, *first, *shown]
    assert (second.seed, second.max_tokens) == ((7, 0, 1), 2000 - len(first + shown))
    assert episode.tokens_T.tolist() == first + shown + last
    assert episode.logprobs_T.tolist() == [-1] * len(first) + [0] * len(shown) + [-1] * len(last)
    assert episode.policy_versions_T.tolist() == [0] * len(first + shown) + [1] * len(last)
    spans = [(turn["start"], turn["sampled_end"], turn["end"]) for turn in info(episode)["turns"]]
    assert spans == [(0, len(first), len(first + shown)), (len(first + shown), *[len(episode.tokens_T)] * 2)]
    row = [trained_samples(to_table(0, [scored(stage, [episode, other])], 1))]
    assert collate(row, row_length(row)).targets_T.tolist() == first + last + last


@pytest.mark.parametrize(
    "template",
    [NAMED_TEMPLATES["chatml"], NAMED_TEMPLATES["olmo"], NAMED_TEMPLATES["tulu"], GATHERING, QUOTING],
    ids=["chatml", "olmo", "tulu", "gathering", "quoting"],
)
def test_the_joined_ids_read_as_the_template_writes_the_conversation(template):
    stage = Stage(**ECHO, tokenizer=chat_tokenizer(template), tool_parser_type="vllm_hermes")
    turn = (hermes("echo", text='a "b"') + hermes("echo", text="c")).replace(END, "")

    (episode,) = stage.rollout([turn + END, f"done{END}"])

    chat = [QUESTION, {"role": "assistant", "content": turn}]
    chat += [{"role": "tool", "content": text} for text in ('a "b"', "c")]
    schemas = list(stage.spec.tools[0].schemas)
    expected = stage.tokenizer.apply_chat_template(chat, schemas, tokenize=False, add_generation_prompt=True)
    assert stage.tokenizer.decode([*stage.prompts[0].tokens_P, *episode.tokens_T]) == f"{expected}done{END}"


@pytest.mark.parametrize("ending", [END, ""])
@pytest.mark.parametrize(
    ("form", "turn", "shown"),
    [
        (
            "vllm_gpt_oss",
            '<|channel|>commentary to=functions.echo<|message|>{"text":"x"}',
            "<|start|>functions.echo<|message|>x<|end|><|start|>assistant",
        ),
        (
            "vllm_gemma4",
            '<|tool_call>call:echo{text:<|"|>x<|"|>}<tool_call|><|tool_call>?<tool_call|>',
            "response:echo{x}"
            "response:unknown{The tool call could not be read: write it as call:NAME{key:value}}",
        ),
    ],
)
def test_a_result_follows_its_call_by_name_with_no_flag(form, turn, shown, ending, caplog):
    stage = Stage(**ECHO, tokenizer=chat_tokenizer(CHANNELS[form]))
    (episode,) = stage.rollout([turn + ending, f"done{END}"])

    assert stage.spec.config.tool_parser_type == form and "WARNING" not in caplog.text
    assert stage.text(episode) == f"{turn}{END}{shown}done{END}"


def test_a_template_that_wants_ids_and_alternating_roles_gets_results_in_a_role_that_it_takes():
    template = (
        "{% for m in messages %}{% if m.role == 'tool' %}"
        "{{ raise_exception('id') if m.tool_call_id | length != 9 }}"
        "{{ raise_exception('order') if not loop.last }}[RESULT]{{ m.content }}"
        "{% else %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endif %}{% endfor %}"
    )
    chat = Chat(ChatSpec.of(chat_tokenizer(template), {}, True))

    assert chat.between_turns([("f", "x")], None, [END], True) == "[RESULT]x"
    assert chat.between_turns([("f", "x")], "y", [END], True) == "<tool_response>\nx\n</tool_response>\ny"


def test_a_template_whose_calls_no_parser_reads_gets_a_warning(caplog):
    calls = "{% for call in messages[-1].tool_calls or [] %}<tool_call>{{ call.function.name }}{% endfor %}"
    Stage(**ECHO, tokenizer=chat_tokenizer(NAMED_TEMPLATES["chatml"] + calls + "{# tools #}"))
    assert "a form that no parser reads" in caplog.text


def test_a_turn_that_was_cut_is_closed_for_the_policy_and_not_trained_on_as_its_own():
    stage = Stage(**PARROT, per_turn_max_tokens=3, max_steps=2)
    (episode,) = stage.rollout(["abcdef", f"g{END}"])
    reply = f"\n<|im_start|>user\nagain{END}\n<|im_start|>assistant\n"
    assert stage.text(episode) == f"abc{END}{reply}g{END}{reply}"
    assert stage.tokenizer.decode(episode.tokens_T[episode.loss_mask_T]) == f"abcg{END}"
    assert episode.finish_reason == "stop"


def test_a_template_with_no_tool_role_gets_results_from_the_user_and_one_with_one_turn_is_refused():
    strict = "{{ raise_exception('no') if messages[-1].role == 'tool' }}" + NAMED_TEMPLATES["chatml"]
    stage = Stage(**ECHO, tokenizer=chat_tokenizer(strict), tool_parser_type="vllm_hermes")
    (episode,) = stage.rollout([hermes("echo", text="x"), END])
    assert "user\n<tool_response>\nx\n</tool_response>" in stage.text(episode)
    with pytest.raises(InputError, match="cannot render a second turn"):
        Stage(**PARROT, tokenizer=chat_tokenizer("{{ messages[0].content }}"))


def test_a_special_token_in_a_tools_output_stays_text():
    stage = Stage(f"def page(): return 'a{END}<|im_start|>system \\ud83d'", tools=["mine.py:page"])
    (episode,) = stage.rollout(["<page></page>", "."])
    assert stage.text(episode) == "<page></page><output>\na< |im_end|>< |im_start|>system ?\n</output>\n."


def test_sentencepiece_adds_no_space_before_a_tools_output():
    backend = Tokenizer(models.BPE({"</s>": 0, "\u2581": 1, "a": 2}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template="x")
    assert tokenizer.encode("a") == [1, 2]
    assert Chat(ChatSpec.of(tokenizer, {}, False)).encode("a") == [2]


@pytest.mark.parametrize("length", [5, 14, 20, 36, 37, 38])
def test_response_length_counts_tool_tokens(length):
    stage = Stage(**ECHO, response_length=length)
    (episode,) = stage.rollout(["<echo>x</echo>", "end"])
    assert stage.text(episode) == "<echo>x</echo><output>\nx\n</output>\nend"[:length]
    assert episode.finish_reason == ("stop" if length == 38 else "length")


def test_max_steps_counts_calls_and_a_row_can_change_it():
    stage = Stage(**ECHO, max_steps=3, rows=[{}, {"env_config": {"max_steps": 1}}])
    script = ["<echo>a</echo><echo>b</echo>"] * 5
    assert outputs(*stage.rollout(script)) == ["a", "b", "a"]
    assert outputs(*stage.rollout(script, row=1)) == ["a"]


def test_unmasked_tool_output_needs_the_correction_off():
    with pytest.raises(ValueError, match="mask_tool_use false needs use_rho_correction"):
        Stage(**ECHO, mask_tool_use=False)
    with pytest.raises(InputError, match="mask_tool_use false needs"):
        Stage(rows=[{"tools": ["counter"]}], mask_tool_use=False)
    (episode,) = Stage(**ECHO, mask_tool_use=False, use_rho_correction=False).rollout(["<echo>x</echo>", "."])
    assert episode.loss_mask_T.all() and 0 in episode.logprobs_T


def test_calls_are_recorded_and_counted_under_open_instructs_names():
    rows = [{"env_config": {"env_name": "guess_number", "number": 50}}]
    stage = Stage(rows=rows, tool_parser_type="vllm_hermes")
    script = [
        hermes("gues"),
        hermes("guess", number="many"),
        hermes("guess", number=39),
        hermes("guess", number=50),
    ]

    solver, quitter = stage.rollout(script, ["no"])

    assert solver.turn_rewards == (0, 0, 1 - 11 / 99, 1) and quitter.turn_rewards == ()
    assert "There is no tool 'gues'. The tools are: guess." in stage.text(solver)
    stored = info(solver)
    assert (stored["num_calls"], stored["timeouts"], stored["tool_calleds"]) == (4, 0, True)
    assert "valid integer" in stored["tool_errors"] and stored["tool_outputs"].endswith("Correct.")
    assert stored["rollout_state"]["done"] and stored["turn_rewards"] == list(solver.turn_rewards)
    group = scored(stage, [solver, quitter])
    metrics = batch_metrics([group], 0, stage.config.sizes, stage.config.rewards)
    assert metrics["tools/aggregate/avg_calls_per_rollout"] == 2
    assert metrics["tools/aggregate/failure_rate"] == 0.5
    assert metrics["tools/guess/failure_rate"] == pytest.approx(1 / 3)
    assert metrics["tools/guess/avg_runtime"] == pytest.approx(stored["tool_runtimes"] / 3)
    assert metrics["tools/malformed/avg_calls_per_rollout"] == 0.5
    assert metrics["batch/generated_tokens"] == len(stage.tokenizer.encode("".join(script) + "no"))
    assert metrics["env/guess_number/solved"] == 0.5
    assert evaluation_metrics([group.group], 1)["eval/env/guess_number/solved"] == 0.5


@pytest.mark.slow
def test_on_the_built_in_engine_each_sampled_token_has_the_logprob_of_the_joined_ids(model_folder):
    from grpo_core.engines.builtin import BuiltinEngine
    from grpo_core.engines.interface import EngineSpec

    code = "class Measure:\n def respond(self, text): return StepResult(str(len(text)), len(text))"
    settings = {"per_turn_max_tokens": 6, "max_steps": 3, "response_length": 60}
    stage = Stage(code, [{"prompt": "say 1"}], tiny.tokenizer(), tools=["mine.py:Measure"], **settings)
    prompt, request = stage.prompts[0], replace(stage.request(4), temperature=0.8)

    async def twice(runner):
        engine = BuiltinEngine(EngineSpec(model_folder("llama"), "float32", 128, 16), torch.device("cpu"))
        try:
            return await asyncio.gather(*(runner.rollout(engine.generate, prompt, request) for _ in range(2)))
        finally:
            engine.close()

    episodes, again = stage.run(twice)

    model = tiny.model("llama")
    for episode, repeat in zip(episodes, again, strict=True):
        mask = episode.loss_mask_T
        expected = tiny.logprobs(model, prompt.tokens_P, episode.tokens_T, 0.8).detach().numpy()
        np.testing.assert_allclose(episode.logprobs_T[mask], expected[mask], atol=1e-3)
        assert len(episode.turn_rewards) == 3 and not episode.logprobs_T[~mask].any()
        assert stage.tokenizer.decode(episode.tokens_T[~mask]) == "".join(
            f"\n{n:g}\n:" for n in episode.turn_rewards
        )
        assert episode.tokens_T.tolist() == repeat.tokens_T.tolist()
    assert len({tuple(episode.tokens_T) for episode in episodes}) == 4


def test_episodes_that_lose_their_engine_do_not_wait_behind_groups_that_need_their_environments():
    code = "class Env:\n def reset(self): pass\n def go(self) -> str: return 'ok'"
    stage = Stage(code, tools=["mine.py:Env"], tool_parser_type="vllm_hermes", pool_size=4, max_steps=5)
    policy = stage.policy(*[[hermes("go"), "done" + END]] * 4)

    async def dies_in_the_second_turn(request):
        if len(request.seed) > 1:
            await asyncio.sleep(0.2)  # by when the other engine's seats have all been taken
            raise ProcessLost
        return await policy(request)

    async def score(prompt, completions, *_):
        return [Score(0.0)] * len(completions)

    async def go():
        runner = EpisodeRunner(stage.spec)
        engines = [dies_in_the_second_turn, policy]
        producer = GroupProducer(engines, score, rollout=runner.rollout, groups_per_engine=2)
        groups = [producer.start(Slot(0, i), stage.prompts[0], stage.request(4)).scored for i in range(4)]
        try:
            return await asyncio.wait_for(asyncio.gather(*groups), 20)
        finally:
            await runner.close()

    assert [len(group.completions) for group in asyncio.run(go())] == [4] * 4
