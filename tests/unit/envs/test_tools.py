"""Users' own tools, the games, and how settings and rows choose among them."""

import asyncio
import json
import socket
import sys
import threading
import time
import urllib.error
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.episodes import END, Stage, calls, chat_tokenizer, hermes, info, outputs, own_folder  # noqa: F401
from support.paths import ROOT
from support.scripted_service import DROP, Reply, serving
from support.started import load_inputs

from grpo_core.common.errors import InputError
from grpo_core.common.retries import is_outage, retry_after, wait_asked_by
from grpo_core.config.loading import load_config
from grpo_core.config.lookups import missing_files
from grpo_core.config.named_templates import NAMED_TEMPLATES
from grpo_core.config.naming import run_name
from grpo_core.envs import session
from grpo_core.envs.games import marks
from grpo_core.envs.instance import RateLimiter
from grpo_core.envs.rows import Setup

HERMES = {"tool_parser_type": "vllm_hermes"}
SCALE = '''
from typing import Literal
def scale(x: float, factor: int, unit: Literal["m", "cm"] = "m"):
    """Make a length larger.

    Args:
        x: The length.
    """
    return {"length": 1 / (1 / x) * factor, "unit": unit}
'''
SHOP = """
class Shop:
    def __init__(self, price: int = 1): self.price = price
    def reset(self, money: int): self.money = money
    async def buy(self, count: int):
        if count * self.price > self.money: raise ToolError("Too dear.")
        self.money -= count * self.price
        return StepResult(f"{self.money} left", count, done=not self.money)
    def look(self): return self.money
    def _restock(self): ...
"""


@pytest.fixture
def shared(monkeypatch):
    """What a test and its tool both see, as `import shared`."""
    space = SimpleNamespace(go=threading.Event(), stopped=threading.Event(), log=[])
    monkeypatch.setitem(sys.modules, "shared", space)
    yield space
    space.go.set()


def test_a_typed_function_is_described_checked_and_given_its_options():
    stage = Stage(
        SCALE, tools=["mine.py:scale"], tool_configs=[{"factor": 3}], chat_template_name="olmo", **HERMES
    )
    properties = {
        "x": {"type": "number", "description": "The length."},
        "unit": {"default": "m", "enum": ["m", "cm"], "type": "string"},
    }
    parameters = {"properties": properties, "required": ["x"], "type": "object"}
    function = {"name": "scale", "description": "Make a length larger.", "parameters": parameters}
    listed = stage.tokenizer.decode(stage.prompts[0].tokens_P).split("functions>")[1].removesuffix("</")
    assert json.loads(listed) == [{"type": "function", "function": function}]

    (episode,) = stage.rollout(
        [hermes("scale", x="2"), hermes("scale", x=2, factor=9), hermes("scale", x=0), END]
    )

    good, overreaching, failing = outputs(episode)
    assert good == '{"length": 6.0, "unit": "m"}'
    assert "there is no argument factor (it takes x, unit)" in overreaching
    assert failing.startswith("ZeroDivisionError") and episode.error is None


def test_the_cached_prompts_follow_the_schemas():
    def prompt(code=SCALE, **settings):
        stage = Stage(code, tools=["mine.py:scale"], chat_template_name="olmo", **settings)
        return stage.tokenizer.decode(stage.prompts[0].tokens_P)

    assert "larger" in prompt()
    assert "bigger" in prompt(SCALE.replace("larger", "bigger"))
    assert '"grow"' in prompt(tool_call_names=["grow"])
    assert "functions" not in prompt(pass_tools_to_chat_template=False)


def test_a_class_offers_its_public_methods_beside_other_tools_and_runs_without_its_file():
    rows = [{"env_config": [{"env_name": "shop", "money": 6}, {"env_name": "counter"}]}]
    stage = Stage(SHOP, rows, tools=["mine:Shop"], tool_configs=[{"price": 2, "pool_size": 1}])
    Path("mine.py").unlink()
    assert Setup.from_json(stage.prompts[0].setup).functions[:3] == ["buy", "look", "increment"]
    script = ["<buy>4</buy>", "<increment></increment>", "<buy>1</buy>", "<buy>2</buy>", "never"]
    for episode in stage.rollout(script, script, script):
        assert outputs(episode) == ["Too dear.", "The counter is at 1.", "4 left", "0 left"]
        assert episode.turn_rewards == (0, -0.1, 1, 2)


def test_a_class_with_step_gives_its_schemas_from_reset():
    code = """
class Doubler:
    def reset(self, bonus=0):
        self.bonus = bonus
        parameters = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
        return [{"type": "function", "function": {"name": "double", "parameters": parameters}}]
    async def step(self, call):
        return {"result": 2 * call.args["n"], "reward": self.bonus, "done": True, "metadata": {"id": call.id}}
"""
    stage = Stage(code, [{"env_config": {"env_name": "doubler", "bonus": 3}}], tools=["mine.py:Doubler"])
    (episode,) = stage.rollout(["<double>x</double>", "<double>4</double>"])
    assert outputs(episode) == ["Wrong arguments for double: n: 'x' is not of type 'integer'", "8"]
    assert episode.turn_rewards == (0, 3)
    assert info(episode)["rollout_state"]["info"] == {"doubler": {"id": "call_1"}}


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_blocking_tool_holds_up_no_other_episode(shared, kind):
    code = f"""
import shared
{kind} door(action: str):
    if action == "open": shared.go.set()
    return shared.go.wait(60) if action == "wait" else ""
"""
    stage = Stage(code, tools=["mine.py:door"])
    waiter, _ = stage.rollout(["<door>wait</door>", END], ["<door>knock</door>", "<door>open</door>", END])
    assert outputs(waiter) == ["true"]


@pytest.mark.parametrize(
    ("settings", "most"), [({"pool_size": 2}, 2), ({"tool_configs": [{"pool_size": 1}]}, 1)]
)
def test_a_pool_reuses_a_bounded_number_of_instances_and_closes_them(shared, settings, most):
    code = """
import shared
class Game:
    def __init__(self): shared.log.append("open")
    def reset(self): ...
    def respond(self, text): return text
    def close(self): shared.log.append("close")
"""
    stage = Stage(code, tools=["mine.py:Game"], max_steps=2, **settings)
    assert shared.log == ["open", "close"], "it is tried once before the run"
    assert [outputs(episode) for episode in stage.rollout(*[["a", "b"]] * 5)] == [["a", "b"]] * 5
    assert shared.log[2:] == ["open"] * most + ["close"] * most


@pytest.mark.parametrize("limit", [{"pool_size": 2}, {"tool_rate_limits": {"ask": 0.001}}])
def test_episodes_that_wait_for_a_tool_are_counted_until_they_are_cancelled(limit):
    code = "import asyncio\nasync def ask() -> int: await asyncio.sleep(60)"
    stage = Stage(code, tools=["mine.py:ask"], **limit, **HERMES)
    policy = stage.policy(*[[hermes("ask"), END]] * 5)

    async def go(runner):
        group = asyncio.create_task(runner.rollout(policy, stage.prompts[0], stage.request(5)))
        await counted(runner, 3)
        group.cancel()
        await counted(runner, 0)
        return len(stage.requests)

    async def counted(runner, count):
        async with asyncio.timeout(20):
            while runner.waiting_samples != count:
                await asyncio.sleep(0.01)

    assert stage.run(go) == 1, "no episode got as far as its second turn"


def test_an_engine_failure_gives_back_what_the_group_held():
    stage = Stage(tools=["counter"], pool_size=2)
    scripted = stage.policy(*[["<increment></increment>", "<submit></submit>"]] * 2)

    async def failing(request):
        if request.seed[1:] == (0, 1):
            await asyncio.Future()
        if request.seed[1:] == (1, 1):
            raise OSError("engine")
        return await scripted(request)

    async def use(runner):
        with pytest.raises(OSError, match="engine"):
            await runner.rollout(failing, stage.prompts[0], stage.request(2))
        episodes = await runner.rollout(scripted, stage.prompts[0], stage.request(2))
        assert len(asyncio.all_tasks()) <= 2
        return episodes

    assert [episode.turn_rewards for episode in stage.run(use)] == [(-0.1, -0.5)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("has_state", [False, True])
def test_an_endless_call_is_stopped_and_ends_the_episode_only_if_state_was_lost(shared, has_state):
    code = f"""
import shared
class Spin:
    {"def reset(self): ..." if has_state else ""}
    def __call__(self):
        try:
            while not shared.go.is_set(): pass
        finally:
            shared.stopped.set()
"""
    (episode,) = Stage(code, tools=["mine.py:Spin"], tool_timeout=1).rollout(["<spin></spin>", END])
    assert outputs(episode) == ["No result within 1 seconds."]
    assert (info(episode)["timeouts"], episode.error) == (1, None)
    assert len(info(episode)["turns"]) == (1 if has_state else 2)
    assert shared.stopped.wait(60)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("def __call__(self): raise ServiceError('index down')", "failed 3 times: index down"),
        (
            "def reset(self): raise KeyError('x')\n def __call__(self): ...",
            "in reset: KeyError: 'x' (mine.py, line 3)",
        ),
        ("def respond(self, text): raise SystemExit(3)", "failed in respond: RuntimeError: SystemExit(3)"),
        ("def respond(self, text): return StepResult('', float('nan'))", "its reward is nan"),
        ("def respond(self, text): return 'ok', 1.0, True", "it is a tuple"),
    ],
)
def test_a_fault_that_is_not_the_models_is_an_error_and_not_a_reward(body, error):
    (episode,) = Stage(f"class It:\n {body}", tools=["mine.py:It"]).rollout(["<it></it>"])
    assert error in episode.error


@pytest.mark.parametrize("ask", ["httpx.get", "httpx2.get", "requests.get", "urllib.request.urlopen"])
def test_a_service_that_is_down_is_an_error_under_any_http_client(ask):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        code = f"import {ask.rpartition('.')[0]}\ndef ask(): return {ask}({url!r})"
        (episode,) = Stage(code, tools=["mine.py:ask"]).rollout(["<ask></ask>"])
    assert "failed 3 times" in episode.error


@pytest.mark.parametrize(("status", "expected"), [(404, False), (429, True), (503, True)])
def test_a_refused_request_is_an_outage_only_if_the_service_is_at_fault(status, expected):
    reply = httpx.Response(
        status, headers={"Retry-After": "7"}, request=httpx.Request("GET", "http://127.0.0.1")
    )
    errors = [httpx.HTTPStatusError("", request=reply.request, response=reply)]
    errors += [urllib.error.HTTPError("", status, "", {"Retry-After": "7"}, None)]
    assert list(map(is_outage, errors)) == [expected] * 2
    assert list(map(wait_asked_by, errors)) == [7, 7]


def test_a_wait_is_read_in_each_form_that_services_give_it():
    assert 1800 < retry_after({"Retry-After": formatdate(time.time() + 3600, usegmt=True)}) <= 3600
    assert retry_after({"retry-after": "1.5"}) == 1.5
    assert [retry_after({"RateLimit": f'"api";r={left};t=55'}) for left in (0, 9)] == [55, 0]
    for text in ("", "soon", "-1", "nan", "inf", formatdate(0, usegmt=True)):
        assert retry_after({"Retry-After": text}) == 0


@pytest.mark.slow
def test_a_tool_that_asks_a_model_waits_out_its_rate_limit(monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    with serving() as service:
        service.script(Reply({"error": {"message": "Slow down"}}, 429, {"Retry-After": "7"}), DROP)
        client = f"openai.OpenAI(base_url={service.url!r}, api_key='a', max_retries=0)"
        code = f"import openai\ndef ask(): return {client}.chat.completions.create(model='a', messages=[])"
        (episode,) = Stage(code, tools=["mine.py:ask"]).rollout(["<ask></ask>"])
    assert "failed 3 times" in episode.error and int(max(pauses)) == 7


def test_a_class_with_no_reset_starts_each_episode_afresh_and_its_bugs_are_logged_once(caplog):
    code = """
class Tally:
    def __init__(self): self.n = 0
    def add(self):
        self.n += 1
        return {"result": self.n, "reward": 1}
    def typo(self): return self.m
"""
    stage = Stage(code, tools=["mine.py:Tally"], pool_size=1, max_steps=2)
    episodes = stage.rollout(*[["<add></add>", "<typo></typo>"]] * 3)
    assert [(outputs(episode)[0], episode.turn_rewards) for episode in episodes] == [("1", (1, 0))] * 3
    assert caplog.text.count("no attribute 'm' (mine.py, line 8)") == 1


@pytest.mark.parametrize("game", [{"env_name": "counter"}, {"env_name": "wordle", "word": "apple"}])
def test_a_game_gets_the_steps_that_it_needs_unless_told_otherwise(game):
    stages = [Stage(rows=[{"env_config": game}], **settings) for settings in ({}, {"max_steps": 3})]
    assert [Setup.from_json(stage.prompts[0].setup).max_steps for stage in stages] == [6, None]


def test_the_parser_follows_the_template_and_another_gets_a_warning(caplog):
    tokenizer = chat_tokenizer("{{ tools }} <tool_call> {{ messages }}")
    given = {"tools": ["mine.py:it"], "tokenizer": tokenizer}
    assert Stage("def it(): ...", **given).spec.config.tool_parser_type == "vllm_hermes"
    assert "does not read" not in caplog.text
    Stage("def it(): ...", tool_parser_type="legacy", **given)
    assert "--tool_parser_type legacy does not read" in caplog.text


def test_counter_and_wordle_give_open_instructs_rewards():
    rows = [{"env_config": {"env_name": "counter", "target": 1}}]
    stage = Stage(rows=[*rows, {"env_config": {"env_name": "wordle", "word": "apple", "max_steps": 6}}])
    up, down, submit = (f"<{name}></{name}>" for name in ("increment", "decrement", "submit"))
    right, wrong = stage.rollout([up, up, down, submit], [submit])
    assert (right.turn_rewards, wrong.turn_rewards) == ((-0.1, -0.1, -0.1, 1), (-0.5,))

    won, lost = stage.rollout(["hm", "<guess>[Apple]</guess>"], ["<guess>paper</guess>"] * 6, row=1)
    assert won.turn_rewards == pytest.approx((0, 1 + 1 / 2 + 0.2 / 2))
    assert lost.turn_rewards == pytest.approx((0, 0, 0, 0, 0, 0.2 + 3 * 0.1 + 0.2))
    assert calls(lost)[0]["output"] == "P A P E R\nY Y G Y X\nGuesses left: 5"
    assert (marks("LLAMA", "HELLO"), marks("EERIE", "THOSE")) == ("YYXXX", "XXXXG")


@pytest.mark.parametrize(
    ("row", "functions"),
    [
        ({}, ["grow"]),
        ({"tools": None, "env_config": {"env_name": None, "env_configs": []}}, ["grow"]),
        ({"tools": "[]"}, None),
        ({"tools": "counter, grow"}, ["grow", "increment", "decrement", "submit"]),
        ({"tools": "['grow' 'nope']"}, ["grow"]),
        ({"tools": [{"type": "function", "function": {"name": "grow"}}]}, ["grow"]),
        ({"tools": ["look"], "env_config": "{'env_name': 'store', 'money': 1}"}, ["look"]),
        ({"Env Config": {"env_configs": [{"env_name": "store", "money": 1}]}}, ["buy", "look", "grow"]),
    ],
)
def test_a_row_chooses_its_tools(row, functions):
    stage = Stage(
        SCALE + SHOP, [row], tools=["mine.py:scale", "mine.py:Shop"], tool_call_names=["grow", "store"]
    )
    setup = stage.prompts[0].setup
    assert (setup and Setup.from_json(setup).functions) == functions


def test_environments_with_different_arguments_share_a_parquet_column():
    cells = [
        {"env_name": "wordle", "word": "apple", "max_steps": 6},
        {"env_name": "counter", "target": 2},
        None,
    ]
    pq.write_table(pa.table({"prompt": ["a", "b", "c"], "env_config": cells}), "rows.parquet")
    assert [prompt.setup for prompt in Stage(file="rows.parquet").prompts] == [
        Setup({"wordle": {"word": "apple"}}, [], 6).to_json(),
        Setup({"counter": {"target": 2}}, ["increment", "decrement", "submit"]).to_json(),
        None,
    ]


@pytest.mark.parametrize(
    ("env_config", "message"),
    [
        ({"env_name": "wordel"}, "Did you mean wordle"),
        ({"env_name": "mine.py:Shop"}, "unknown environment"),
        ({"env_name": "wordle"}, "word: Field required"),
        ({"env_name": "wordle", "word": "toolong"}, "word: String should match"),
        ({"env_name": "counter", "goal": 1}, "there is no argument goal"),
        ({"env_name": "counter", "max_steps": 0}, "max_steps"),
        ([{"env_name": "counter"}] * 2, "counter twice"),
        ({"word": "apple"}, "no env_name"),
        ('{"env_name": ', "not valid JSON"),
    ],
)
def test_a_bad_row_is_named(env_config, message):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}"):
        Stage(SHOP, [{}, {"env_config": env_config}])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": ["mine.py"]}, "expected file.py:name"),
        ({"tools": ["mine.py:Shed"]}, "no function 'Shed'"),
        ({"tools": ["mine.py:Shop"], "tool_configs": [{"cost": 1}]}, "there is no argument cost"),
        ({"tools": ["counter", "counter"]}, "the same name"),
        ({"tools": ["counter", "counter"], "tool_call_names": ["a", "b"]}, "a function named increment"),
        ({"tools": ["python"], "tool_configs": [{"unsandboxed": True}]}, "only --allow_unsandboxed_code"),
    ],
)
def test_a_bad_tool_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        Stage(SHOP, **settings)


def test_the_settings_read_alike_from_flags_and_from_a_recipe():
    flags = ["--tools", "python", "counter", "--tool_configs", '{"timeout": 5}', "{}"]
    lists = "tools: [python, counter]\n{}tool_configs: [{{timeout: 5}}, {{}}]"
    Path("python").mkdir()
    for text in (lists.format(""), "tools:\n  " + lists.format("  ")):
        Path("recipe.yaml").write_text(text)
        assert load_config("recipe.yaml") == load_config(flags=flags)
    assert (
        run_name(load_config(flags=[*flags, "--pool_size", "3"]))
        == run_name(load_config(flags=flags))
        != run_name(load_config())
    )
    assert [
        line.split(":")[0] for line in missing_files(load_config(flags=["--tools", "code", "a.py:f"]))
    ] == [
        "--tools code",
        "--tools a.py",
    ]
    for options, message in [
        ('{"api_key": "k"}', "environment only"),
        ("{", "JSON object"),
        ("{} {}", "not 2"),
    ]:
        with pytest.raises(InputError, match=message):
            load_config(flags=["--tools", "python", "--tool_configs", *options.replace(": ", ":").split()])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["running_total", "wordle"])
def test_a_recipes_rows_need_no_verifier_and_its_held_out_episodes_are_new(recipe, model_folder):
    sizes = {"max_prompt_token_length": 400, "response_length": 100}
    config = load_config(recipe, overrides={"model_name_or_path": model_folder("llama"), **sizes})
    evaluating = config.with_settings({"objective": "eval", "dataset_mixer_list": []})
    inputs = load_inputs(evaluating)
    assert [tool.name for tool in inputs.episodes.tools] == [recipe]
    trained = Stage(file=f"builtin:{recipe}", tools=config.tools.tools).prompts
    assert not {prompt.setup for prompt in trained} & {prompt.setup for prompt in inputs.eval_prompts}
    Path("plain.jsonl").write_text('{"prompt": "a", "tools": []}')
    with pytest.raises(InputError, match="Some rows have no reward"):
        load_inputs(evaluating.with_settings({"dataset_mixer_eval_list": ["plain.jsonl", 1.0]}))


def test_running_total_pays_for_each_right_answer():
    rows = [{"env_config": {"env_name": "running_total", "numbers": [1, 2, 3, 4]}}]
    stage = Stage(rows=rows, tools=load_config("running_total").tools.tools)
    episodes = stage.rollout(["1+2 is 3", "6", "10"], ["3", "5"], ["no"])
    assert [episode.turn_rewards[-1] for episode in episodes] == [1, 1 / 3, 0]
    assert outputs(episodes[0]) == ["Now add 3 to that.", "Now add 4 to that.", "Right."]


def test_the_guides_environment_works_as_written():
    guide = (ROOT / "docs/tools.md").read_text()
    code, rows, recipe = (
        guide.split(f"```{kind}\n")[1].split("```")[0] for kind in ("python", "json", "yaml")
    )
    for name, text in {"shop.py": code, "shop.jsonl": rows, "shop.yaml": recipe}.items():
        Path(name).write_text(text)
    tokenizer = chat_tokenizer("{# Like Qwen3's, it asks for <tool_call>. #}" + NAMED_TEMPLATES["chatml"])
    stage = Stage(file="shop.jsonl", tokenizer=tokenizer, **load_config("shop.yaml").tools.model_dump())
    (episode,) = stage.rollout([hermes("price", shelf=4), hermes("price", shelf=2), hermes("buy", shelf=2)])
    assert outputs(episode) == ["The shelves are 1 to 3.", "2", "Bought."]
    assert episode.turn_rewards == (0, 0, 1)


def test_a_rate_limit_spaces_all_episodes_calls_and_retries_outside_their_time_limit():
    code = """
import time
TIMES = []
def ask() -> list:
    TIMES.append(time.monotonic())
    if len(TIMES) == 1:
        raise ServiceError("busy")
    return TIMES
"""
    stage = Stage(code, tools=["mine.py:ask"], tool_rate_limits={"ask": 10}, tool_timeout=0.5, **HERMES)
    started = time.monotonic()
    played = stage.rollout(*[[hermes("ask"), END]] * 7)
    assert all(call["success"] for one in played for call in calls(one))
    times = max((json.loads(outputs(one)[0]) for one in played), key=len)
    assert [moment - started >= index / 10 for index, moment in enumerate(times)] == [True] * 8
    with pytest.raises(InputError, match=r"no tool is called aks.*: ask"):
        Stage(code, tools=["mine.py:ask"], tool_rate_limits={"aks": 1}, **HERMES)
    with pytest.raises(InputError, match=r"no tool is called mine\.py:ask"):
        Stage(code, tools=["mine.py:ask"], tool_rate_limits={"mine.py:ask": 1}, **HERMES)


def test_the_wait_for_a_turn_is_not_recorded_as_the_tools_time(monkeypatch):
    async def wait_an_hour(pace):
        now = time.monotonic
        monkeypatch.setattr(session, "time", SimpleNamespace(monotonic=lambda: now() + 3600))

    monkeypatch.setattr(RateLimiter, "wait", wait_an_hour)
    (episode,) = Stage("def ask() -> int: return 1", tools=["mine.py:ask"], **HERMES).rollout(
        [hermes("ask"), END]
    )
    assert calls(episode)[0]["seconds"] < 3600


def test_a_renamed_built_in_is_limited_by_its_own_name_and_a_queue_past_task_timeout_is_foreseen(caplog):
    settings = {"tools": ["s2_search"], "tool_call_names": ["papers"], "task_timeout": 7200, **HERMES}
    stage = Stage(tool_rate_limits={"s2_search": 100}, **settings)
    assert stage.spec.rate_limit(stage.spec.tools[0]) == 100 and "--task_timeout" not in caplog.text
    Stage(tool_rate_limits={"papers": 0.01}, **settings)
    assert "Raise --task_timeout" in caplog.text
