"""What an agent is told and what is kept of it, with the real `openai` client and a scripted policy."""

import asyncio
import itertools
import json
from contextlib import closing

import psutil
import pytest
from support.agents import TEMPLATE, Theatre, turns_of, turns_sampled
from support.episodes import CHANNELS, END, chat_tokenizer, info

from grpo_core import InputError, RunConfig
from grpo_core.sampling.agents import workers
from grpo_core.sampling.episode_setup import find_agent

pytestmark = pytest.mark.slow

CALL = '<tool_call>{"name":"add","arguments":{"a":  1}}</tool_call>'  # not as the template would write it
OFFERED = [{"type": "function", "function": {"name": name}} for name in ("add", "sub")]
CHOOSING = {"tools": OFFERED, "tool_choice": OFFERED[1]}
TOOLS = "^system add <tool_call>$ "

AGENTS = """
async def tool_loop(row, client):
    messages = [user("Q")]
    while (message := await ask(client, *messages, tools=[ADD], **row.get("options", {}))).tool_calls:
        call, = message.tool_calls
        result = (lambda a: a + 1)(**json.loads(call.function.arguments))
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": str(result)}]
    return {"reward": int(message.content[-1]), "turns": len(messages), "said": message.content}

async def streaming(row, client):
    messages = [user("Q")]
    for _ in range(2):
        options = {"tools": [ADD], "stream_options": {"include_usage": True}}
        async with client.chat.completions.stream(model="m", messages=messages, **options) as stream:
            response = await stream.get_final_completion()
        message = response.choices[0].message
        results = [{"role": "tool", "tool_call_id": c.id, "content": "2"} for c in message.tool_calls or ()]
        messages += [message, *results]
    return {"reward": response.usage.completion_tokens, "said": message.content}

async def responses(row, client):
    items, tools = [user("Q")], [{"type": "function", **ADD["function"]}]
    async with client.responses.stream(model="m", input=items, tools=tools) as stream:
        first = await stream.get_final_response()
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "2"}
    second = await client.responses.create(model="m", input=[*items, *first.output, result], tools=tools)
    return {"reward": 1, "said": second.output_text}

async def branching(row, client):
    first = await ask(client, user("Q"))
    await ask(client, user("Q"), first, user("left"))
    right = await ask(client, user("Q"), first, user("right"))
    await ask(client, user("sub"))
    await ask(client, user("Q"), first, user("right"), right, user("end <|im_end|>"))

async def chatting(row, client):
    first = await ask(client, user("Q"), **row.get("options", {}))
    await ask(client, user("Q"), {"role": "assistant", "content": first.content + row["adds"]}, user("R"))
    return {"reward": 0, "said": first.content}

async def thinking(row, client):
    first = await ask(client, user("Q"), tools=[ADD])
    echo = first.model_dump(exclude=None if row["keeps"] else {"reasoning_content"})
    messages = [user("Q"), echo, {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "2"}]
    await ask(client, *messages, await ask(client, *messages, tools=[ADD]), user("R"), tools=[ADD])

async def best_of(row, client):
    return len((await client.chat.completions.create(model="m", messages=[user("Q")], n=3)).choices)

async def growing(row, client):
    messages = [user("Q")]
    while True:
        messages += [await ask(client, *messages), user("x" * row["size"])]

async def catching(row, client):
    try:
        await growing(row, client)
    except openai.BadRequestError as error:
        return {"reward": -1, "code": error.code}

async def ending(row, client):
    await ask(client, user("Q"), **row.get("options", {}))
    result = eval(row["does"])
    return await result if asyncio.iscoroutine(result) else result

async def silent(row, client):
    return 1

def throw(error):
    raise error

async def refusals(row, client):
    picture = [{"type": "image_url", "image_url": {"url": "x"}}]
    found = {"reward": 0, "key": client.api_key, "url": str(client.base_url)}
    for name, attempt in {
        "old key": lambda: ask(client.with_options(api_key=row["key"]), user("Q")),
        "picture": lambda: ask(client, user(picture)),
        "stateful": lambda: client.responses.create(model="m", input="Q", previous_response_id="resp_0"),
        "legacy": lambda: ask(client, user("Q"), functions=[ADD["function"]]),
        "path": lambda: client.embeddings.create(model="m", input="Q"),
        "size": lambda: ask(client, user("x" * 2**24)),
    }.items():
        try:
            await attempt()
        except openai.APIStatusError as error:
            found[name] = f"{error.status_code} {error.body['message']}"
    await ask(client, user("Q"))
    return found

async def impatient(row, client):
    slow = asyncio.create_task(ask(client, user("slow"), n=row["n"]))
    await ask(client, user("once that has begun"))
    if row["hangs_up"]:
        slow.cancel()
        await ask(client, user("once that has ended"))

async def greedy(row, client):
    await ask(client, user("Q"))
    try:
        await ask(client, user("more"), n=row["n"])
    except openai.BadRequestError:
        return 1

def rewrapping(kind):
    try:
        throw(type(kind, (Exception,), {})())
    except Exception:
        raise RuntimeError("The agent failed.")

async def sharing(row, client):
    globals().setdefault("CLIENTS", []).append(client)
    while len(CLIENTS) < 2:
        await asyncio.sleep(0)
    await ask(CLIENTS[-1], user("Q"))

def blocking(row, client):
    client.chat.completions.create(model="m", messages=[user("Q")])
    return eval(row["does"])
"""


@pytest.fixture(scope="module")
def theatre(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    with closing(Theatre(folder, AGENTS, chat_tokenizer(TEMPLATE), max_calls_per_episode=6)) as opened:
        yield opened


def assert_exact(theatre, episode):
    stored = turns_of((one.prompt_P, one.tokens_T, one.sampled_T) for one in episode.segments)
    assert not episode.error and stored == turns_sampled(theatre.sampled)


@pytest.mark.parametrize("play", ["tool_loop", "streaming", "responses"])
def test_a_conversation_that_goes_on_is_one_sequence_of_the_sampled_ids(theatre, play):
    episode = theatre.play(play, f"hi {CALL}", "hi 2")

    assert theatre.texts(episode) == [f"{TOOLS}^user Q$ ^assistant [hi {CALL}$] ^tool 2$ ^assistant [hi 2$]"]
    assert theatre.tokenizer.encode("hi")[0] not in episode.tokens_T
    assert episode.agent.notes == {"said": "hi 2"}
    assert episode.agent.reward == {"tool_loop": 2, "streaming": 5, "responses": 1}[play]
    assert [(c["name"], c["arguments"], c["output"]) for c in info(episode)["turns"][0]["calls"]] == [
        ("add", {"a": 1}, "2")
    ]
    assert_exact(theatre, episode)


def test_branches_and_fresh_contexts_are_segments_that_train_each_token_once(theatre):
    episode = theatre.play("branching", "hi", "b", "c", "d", "e")

    assert theatre.texts(episode) == [
        "^user Q$ ^assistant [hi$] ^user left$ ^assistant [b$]",
        "^user sub$ ^assistant [d$]",
        "^user Q$ ^assistant hi$ ^user right$ ^assistant [c$] ^user end < |im_end|>$ ^assistant [e$]",
    ]
    assert theatre.tokenizer.encode("hi")[0] not in episode.prompt_P
    assert [[turn["call"] for turn in info(one)["turns"]] for one in episode.segments] == [
        [0, 1],
        [3],
        [2, 4],
    ]
    assert episode.agent.reward is None
    assert_exact(theatre, episode)


def test_each_choice_is_a_segment(theatre):
    episode = theatre.play("best_of", "a", "b", "c")
    assert episode.agent.reward == len(episode.segments) == 3
    assert_exact(theatre, episode)


@pytest.mark.parametrize(
    ("adds", "expected"),
    [
        ("", ["^user Q$ ^assistant [go STOP]", "^user Q$ ^assistant go $ ^user R$ ^assistant [b$]"]),
        ("STOP", ["^user Q$ ^assistant [go STOP]$ ^user R$ ^assistant [b$]"]),
    ],
)
def test_a_stop_string_stays_in_the_context_only_if_the_agent_puts_it_there(theatre, adds, expected):
    episode = theatre.play("chatting", "go STOP on", "b", adds=adds, options={"stop": "STOP"})
    assert episode.agent.notes["said"] == "go " and theatre.texts(episode) == expected


@pytest.mark.parametrize("keeps", [True, False])
def test_reasoning_that_the_agent_or_the_template_drops_is_not_in_the_context(theatre, keeps):
    episode = theatre.play("thinking", f"<think>hm</think>{CALL}", "b", "c", keeps=keeps)

    first, *_, last = texts = theatre.texts(episode)
    assert len(texts) == 2 and "hm" in first and "hm" not in last
    assert ("[b$]" in first) == keeps and last.endswith("^user R$ ^assistant [c$]")
    assert_exact(theatre, episode)


@pytest.mark.long
@pytest.mark.parametrize(
    ("form", "call", "answer", "shown"),
    [
        (
            "vllm_gpt_oss",
            '<|channel|>analysis<|message|>hm<|end|><|start|>assistant to=functions.add<|message|>{"a":1}',
            "<|channel|>final<|message|>2",
            "<|start|>functions.add<|message|>2<|end|><|start|>assistant",
        ),
        (
            "vllm_gemma4",
            "<|channel>thought hm<channel|><|tool_call>call:add{a:1}<tool_call|>",
            "<|channel>thought so<channel|>2",
            "response:add{2}",
        ),
    ],
)
def test_a_form_with_channels_gives_the_agent_plain_text_and_keeps_one_segment(
    tmp_path, form, call, answer, shown
):
    with closing(Theatre(tmp_path, AGENTS, chat_tokenizer(CHANNELS[form]))) as theatre:
        episode = theatre.play("tool_loop", call, answer)

    assert theatre.tokenizer.decode(episode.tokens_T) == f"{call}{END}{shown}{answer}{END}"
    assert info(episode)["agent"]["messages"][-1]["content"] == "2"


def test_settings_that_would_bias_training_are_overridden_with_one_notice(theatre):
    options = {"temperature": 0, "top_p": 0.5, "max_tokens": 150}
    theatre.play("tool_loop", CALL, "2", options=options)

    assert [(r.temperature, r.top_p, r.max_tokens) for r, _ in theatre.sampled] == [(1, 1, 150)] * 2
    (notice,) = theatre.runner.take_warnings()
    assert "temperature, top_p" in notice


@pytest.mark.parametrize(
    ("play", "script", "columns", "failure"),
    [
        ("growing", "a", {"size": 1}, "more than 6 calls"),
        ("growing", "a", {"size": 300}, "must fit in 500 tokens"),
        ("growing", "a", {"size": 10**5}, "must fit in 500 tokens"),
        ("tool_loop", "<tool_call>{oops</tool_call>", {}, "could not be read"),
        ("tool_loop", CALL.replace("add", "sub"), {}, "no tool 'sub'"),
        ("tool_loop", CALL.replace('"a"', '"a": 1, "b"'), {}, "Wrong arguments for add"),
        ("tool_loop", "x" * 300, {}, "cut off"),
        ("ending", "a", {"does": "throw(__import__('agents').MaxTurnsExceeded('10'))"}, "MaxTurnsExceeded"),
        (
            "ending",
            "a",
            {"does": "1 / 0", "options": {"response_format": {"type": "json_object"}}},
            "not JSON",
        ),
        ("ending", "a", {"does": "1 / 0", "options": {"tools": [], "tool_choice": "required"}}, "no tool"),
        ("tool_loop", CALL, {"options": {"max_tokens": 20}}, "call was cut"),
        ("ending", "[1, 2]", {"does": "json.loads('[1')", "options": {"max_tokens": 2}}, "JSONDecodeError"),
        ("ending", "a", {"does": "rewrapping('MaxTurnsExceeded')"}, "The agent failed"),
        ("ending", CALL, {"does": "1 / 0", "options": CHOOSING}, "had to call sub"),
    ],
)
def test_what_the_policy_causes_is_a_failed_episode(theatre, play, script, columns, failure):
    episode = theatre.play(play, script, **columns)

    assert failure in episode.agent.failure
    is_cut = failure in ("must fit in 500 tokens", "cut off") or "max_tokens" in columns.get("options", ())
    assert (episode.finish_reason == "length") == is_cut
    assert_exact(theatre, episode)


def test_an_agent_that_catches_a_limit_gives_its_own_reward(theatre):
    result = theatre.play("catching", "a", size=300).agent
    assert (result.reward, result.failure, result.notes) == (-1, None, {"code": "context_length_exceeded"})


@pytest.mark.parametrize(
    ("play", "script", "columns", "error"),
    [
        ("ending", "a", {"does": "1 / 0"}, "raised ZeroDivisionError: division by zero (agent.py, line"),
        ("ending", "a", {"does": "sys.exit(3)"}, "raised SystemExit"),
        ("ending", "a", {"does": "float('nan')"}, "not a finite number"),
        ("ending", "x" * 300, {"does": "throw(ConnectionError('down'))"}, "raised ConnectionError"),
        ("ending", "a title", {"does": "row['typo']", "options": {"max_tokens": 2}}, "raised KeyError"),
        ("silent", "a", {}, "made no call"),
    ],
)
def test_what_the_agent_causes_is_an_error(theatre, play, script, columns, error):
    episode = theatre.play(play, script, **columns)
    assert error in episode.error and not (episode.agent and episode.agent.failure)


@pytest.mark.long
def test_the_first_error_of_a_kind_has_its_traceback_in_the_log(tmp_path, capfd):
    with closing(Theatre(tmp_path, AGENTS, chat_tokenizer(TEMPLATE))) as theatre:
        for _ in range(2):
            theatre.play("ending", "a", does="1 / 0")
    assert capfd.readouterr().err.count("in ending") == 1


@pytest.mark.parametrize(("n", "hangs_up"), [(1, True), (3, True), (3, False)])
def test_a_call_that_the_agent_gives_up_is_dropped_with_all_its_choices(theatre, n, hangs_up):
    begun, ended, choices = asyncio.Event(), asyncio.Event(), itertools.count(1)

    async def generate(request):
        text = theatre.tokenizer.decode(request.prompt_P)
        if "slow" in text:
            if next(choices) < n:  # only the last choice never ends
                return await theatre.saying("b")(request)
            begun.set()
            try:
                await asyncio.Future()
            finally:
                ended.set()
        await (begun if "begun" in text else ended).wait()
        return await theatre.saying("a")(request)

    (episode,) = theatre.run(theatre.group("impatient", generate, n=n, hangs_up=hangs_up))
    assert not episode.error and len(episode.segments) == 1 + hangs_up
    assert not any("slow" in text for text in theatre.texts(episode))


def test_a_request_with_more_choices_than_are_left_samples_none(theatre):
    episode = theatre.play("greedy", "a", n=theatre.config.tools.max_calls_per_episode)
    assert episode.agent.reward == len(episode.segments) == len(theatre.sampled) == 1


def test_an_episode_cannot_call_with_the_client_of_another(theatre):
    episodes = theatre.run(theatre.group("sharing", theatre.saying("a"), samples=2))
    borrower, owner = sorted(episodes, key=lambda episode: not episode.error)
    assert "the `client` of another episode" in borrower.error
    assert not owner.error and len(owner.segments) == 1


def test_requests_that_cannot_be_served_say_why(theatre):
    earlier = theatre.play("refusals", "a", key="wrong").agent.notes
    notes = theatre.play("refusals", "a", key=earlier["key"]).agent.notes

    assert notes["url"].startswith("http://127.0.0.1:") and notes["key"] != earlier["key"]
    assert notes["old key"].startswith("401") and notes["path"].startswith("404")
    assert "messages.0.content" in notes["picture"] and "only text" in notes["picture"]
    assert "Give them as tools" in notes["legacy"]
    assert "previous_response_id" in notes["stateful"] and "16 MiB" in notes["size"]
    assert len(theatre.sampled) == 1


def test_hundreds_of_episodes_run_at_once(tmp_path):
    everyone = asyncio.Barrier(256)

    async def generate(request):
        await everyone.wait()
        return await theatre.saying(CALL, str(request.seed[-2] % 10))(request)

    with closing(Theatre(tmp_path, AGENTS, chat_tokenizer(TEMPLATE), "tool_loop", pool_size=256)) as theatre:
        episodes = theatre.run(theatre.group("", generate, samples=256))
    assert [episode.agent.reward for episode in episodes] == [index % 10 for index in range(256)]


@pytest.mark.parametrize(
    ("function", "does", "error"),
    [
        ("ending", "os._exit(7)", "killed its process, with status 7"),
        ("ending", "asyncio.sleep(600)", "neither made a call nor returned in 3 s"),
        pytest.param("ending", "time.sleep(600)", "blocked the event loop", marks=pytest.mark.long),
        pytest.param("blocking", "os._exit(7)", "killed its process, with status 7", marks=pytest.mark.long),
        pytest.param("blocking", "time.sleep(600)", "neither made a call", marks=pytest.mark.long),
    ],
)
def test_an_agent_that_hangs_or_kills_its_process_costs_no_other_episode(
    tmp_path, monkeypatch, function, does, error
):
    monkeypatch.setattr(workers, "ANSWER_SECONDS", 2)
    limit = {"tool_timeout": 3} if "sleep" in does else {}
    before = set(psutil.Process().children())

    async def both():
        bystander_waits, culprit_ended = asyncio.Event(), asyncio.Event()

        async def first(request):
            await bystander_waits.wait()
            return await theatre.saying("a")(request)

        async def slow(request):
            """It takes longer than `tool_timeout` if the other hangs, and that is not the agent's time."""
            bystander_waits.set()
            await culprit_ended.wait()
            return await theatre.saying("b")(request)

        bystander = asyncio.create_task(theatre.group("", slow, does="1"))
        culprit = await theatre.group("", first, does=does)
        culprit_ended.set()
        return *culprit, *await bystander

    with closing(Theatre(tmp_path, AGENTS, chat_tokenizer(TEMPLATE), function, **limit)) as theatre:
        culprit, bystander = theatre.run(both())

    assert error in culprit.error
    assert (bystander.error, bystander.agent.reward, len(bystander.segments)) == (None, 1, 1)
    left = [one for one in set(psutil.Process().children()) - before if "tracker" not in str(_words(one))]
    assert not psutil.wait_procs(left, timeout=30)[1]


def _words(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


@pytest.mark.parametrize(
    ("code", "problem"),
    [
        ("def other(row, client): ...", "has no function 'rollout'"),
        ("def rollout(row): ...", "must take two arguments"),
        ("1 / 0", "does not load: ZeroDivisionError"),
    ],
)
def test_an_agent_that_cannot_work_is_refused_at_the_start(tmp_path, code, problem):
    (tmp_path / "mine.py").write_text(code)
    config = RunConfig().with_settings({"rollout": str(tmp_path / "mine.py")})
    with pytest.raises(InputError, match=problem):
        find_agent(config.tools)


def test_the_record_has_the_final_conversation(theatre):
    record = info(theatre.play("tool_loop", CALL, "2"))["agent"]
    assert [message["role"] for message in record["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert "add" in json.dumps(record["tools"]) and (record["calls"], record["segments"]) == (2, 1)


@pytest.mark.long
def test_a_key_of_the_environment_never_becomes_the_ids_of_a_prompt(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-1234567890abcdef")
    code = "async def leaking(row, client): await ask(client, user(os.environ['SHOP_API_KEY']))"
    with closing(Theatre(tmp_path, code, chat_tokenizer(TEMPLATE))) as theatre:
        episode = theatre.play("leaking", "ok")
        assert theatre.texts(episode) == ["^user $SHOP_API_KEY$ ^assistant [ok$]"]
