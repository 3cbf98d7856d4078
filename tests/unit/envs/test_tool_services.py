"""The built-in tools that reach out, each against a local server that speaks as its service does."""

import json
import os
import signal
import socket
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
from support.episodes import END, Stage, calls, hermes, info, outputs, own_folder  # noqa: F401
from support.running import free_port, server

from grpo_core.common.errors import InputError
from grpo_core.config.tools import ToolConfig

pytestmark = pytest.mark.slow

KEY, PAGE = "key-5ec2e7", "https://site.invalid/a?b=1"
BEARER = ("Authorization", f"Bearer {KEY}")
HERMES = {"tool_parser_type": "vllm_hermes"}
SERVICES = {
    "serper_search": SimpleNamespace(
        variable="SERPER_API_KEY",
        header=("X-API-KEY", KEY),
        argument="a & b",
        asked=("POST", {"q": "a & b", "num": 5}),
        reply={
            "searchParameters": {"q": "a & b", "type": "search"},
            "answerBox": {"answer": "42"},
            "organic": [{"title": "T", "link": PAGE, "snippet": "S", "position": 1}],
        },
        shown=f"42\n\nT\nS\nSource: {PAGE}",
        nothing=({"searchParameters": {}, "organic": []}, "No results."),
    ),
    "s2_search": SimpleNamespace(
        variable="S2_API_KEY",
        header=("x-api-key", KEY),
        argument="a & b",
        asked=("GET", {"query": "a & b", "limit": "10"}),
        reply={
            "data": [{"score": 0.9, "paper": {"title": "T"}, "snippet": {"text": "S", "snippetKind": "body"}}]
        },
        shown="T\nS",
        nothing=({"data": []}, "No results."),
    ),
    "jina_browse": SimpleNamespace(
        variable="JINA_API_KEY",
        header=BEARER,
        argument=PAGE,
        asked=("POST", {"url": PAGE}),
        reply={"code": 200, "status": 20000, "data": {"title": "T", "url": PAGE, "content": "x" * 20_000}},
        shown="T\n\n" + "x" * 19_997 + "\n[cut short]",
        nothing=({"code": 200, "data": {"title": "", "content": ""}}, "The page is empty."),
    ),
    "crawl4ai_browse": SimpleNamespace(
        variable="CRAWL4AI_API_KEY",
        header=BEARER,
        argument=PAGE,
        asked=(
            "POST",
            {
                "urls": [PAGE],
                "crawler_config": {"type": "CrawlerRunConfig", "params": {"page_timeout": 30_000}},
            },
        ),
        reply={"success": True, "results": [{"success": True, "markdown": {"raw_markdown": "# T"}}]},
        shown="# T",
        nothing=({"success": True, "results": [{"success": True, "markdown": None}]}, "The page is empty."),
    ),
    "python": SimpleNamespace(
        variable="GRPO_CODE_API_TOKEN",
        header=BEARER,
        argument="print(1)",
        asked=("POST", {"code": "print(1)", "timeout": 3}),
        reply={"output": "1\n", "error": None, "success": True},
        shown="1",
        nothing=({"output": "", "error": None, "success": True}, ""),
    ),
}
each_service = pytest.mark.parametrize("name", SERVICES)


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """The addresses of names under .invalid. No name server is asked, and the others there do not exist."""
    known, resolve = {}, socket.getaddrinfo

    def getaddrinfo(host, *args, **options):
        if not str(host).endswith(".invalid"):
            return resolve(host, *args, **options)
        if host not in known:
            raise socket.gaierror(socket.EAI_NONAME, "no such name")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, 0)) for address in known[host]]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return known


@contextmanager
def serving(*replies):
    """Gives each (status, body) in turn, and the last from then on. With no status, it never answers."""
    seen, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            asked = json.loads(sent) if sent else dict(parse_qsl(urlsplit(self.path).query))
            seen.append(((self.command, asked), self.headers))
            status, body = replies[min(len(seen), len(replies)) - 1]
            if status is None:
                over.wait(60)
                return
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        do_GET = do_POST

        def log_message(self, *_): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}/", seen
        finally:
            over.set()
            listener.shutdown()


@pytest.fixture
def ask(monkeypatch):
    def ask(name, url, argument=None, seconds=None):
        monkeypatch.setenv(SERVICES[name].variable, f"{KEY}\n")
        stage = Stage(tools=[name], tool_configs=[{"api_endpoint": url}])
        if seconds and name == "python":  # Its own limit allows a minute for the server's queue.
            stage.spec = replace(stage.spec, config=ToolConfig(tool_timeout=seconds))
        elif seconds:
            stage.spec.tools[0].options["timeout"] = seconds
        (episode,) = stage.rollout([f"<{name}>{argument or SERVICES[name].argument}</{name}>", END])
        assert KEY not in f"{episode.tool_info} {episode.error} {stage.spec}"
        return episode

    return ask


@each_service
def test_a_service_is_asked_in_its_own_form_and_again_after_a_rate_limit(name, ask):
    service = SERVICES[name]
    with serving(
        (429, {"message": "Too Many Requests"}), (200, service.reply), (200, service.nothing[0])
    ) as (url, seen):
        episode, empty = ask(name, url), ask(name, url)
    assert (outputs(episode), episode.error) == ([service.shown], None)
    assert (outputs(empty), empty.error) == ([service.nothing[1]], None)
    assert [asked for asked, _ in seen] == [service.asked] * 3
    assert seen[0][1][service.header[0]] == service.header[1]


@each_service
@pytest.mark.parametrize(
    "reply",
    [
        (429, "slow down"),
        (503, ""),
        (401, f"bad key {KEY}"),
        (200, ""),
        (200, "<html>"),
        (200, {}),
        (None, ""),
    ],
    ids=["429", "503", "401", "empty", "html", "no fields", "silent"],
)
def test_an_outage_is_an_error_and_the_model_sees_nothing_of_it(name, reply, ask):
    with serving(reply) as (url, seen):
        episode = ask(name, url, seconds=None if reply[0] else 0.1)
    assert episode.error.startswith(f"{name} ") and episode.loss_mask_T.all()
    assert len(seen) == 3 or not reply[0]


@pytest.mark.parametrize(
    ("name", "reply", "is_outage"),
    [
        ("serper_search", (400, {"message": "Not enough credits", "statusCode": 400}), True),
        ("s2_search", (400, {"error": "Unacceptable query params"}), False),
        ("jina_browse", (402, {"data": None, "code": 402, "name": "InsufficientBalanceError"}), True),
        ("jina_browse", (422, {"data": None, "code": 422, "message": "Failed to goto"}), False),
        ("jina_browse", (413, {"data": None, "code": 413, "name": "TargetFileTooLargeError"}), False),
        ("crawl4ai_browse", (500, {"detail": "Crawl request failed: net::ERR_NAME_NOT_RESOLVED"}), False),
        ("crawl4ai_browse", (200, {"results": [{"success": False, "error_message": "404"}]}), False),
        ("python", (200, {"output": "1\n", "error": "NameError", "success": False}), False),
    ],
)
def test_a_refusal_of_the_models_request_is_shown_to_it(name, reply, is_outage, ask):
    with serving(reply) as (url, seen):
        episode = ask(name, url)
    assert (bool(episode.error), len(seen), calls(episode)[0]["success"]) == (
        is_outage,
        3 if is_outage else 1,
        False,
    )


def test_the_reader_is_given_a_time_limit_but_not_told_to_use_it_all(ask):
    with serving((200, SERVICES["jina_browse"].reply)) as (url, seen):
        ask("jina_browse", url)
    assert (seen[0][1]["X-Timeout"], seen[0][1]["X-Respond-Timing"]) == ("30", "resource-idle")


def test_a_crawler_is_not_sent_to_a_local_address_or_a_file(ask, tmp_path):
    with serving((200, SERVICES["crawl4ai_browse"].reply)) as (url, seen):
        for address in (url, url.replace("127.0.0.1", "localhost"), (tmp_path / "rows.jsonl").as_uri()):
            assert "not the address of a public web page" in outputs(ask("crawl4ai_browse", url, address))[0]
    assert not seen


@pytest.mark.parametrize("name", ["jina_browse", "crawl4ai_browse"])
def test_a_name_is_as_private_as_any_address_that_it_stands_for(ask, names, name):
    with serving((200, SERVICES[name].reply)) as (url, seen):
        for addresses in (["127.0.0.1"], ["1.2.3.4", "10.0.0.7"], ["::ffff:192.168.0.7"], ["fd00::7"]):
            names["site.invalid"] = addresses
            assert "not the address of a public web page" in outputs(ask(name, url))[0]
        assert not seen
        names["site.invalid"] = ["1.2.3.4"]  # only the local mock of the service is ever contacted
        assert outputs(ask(name, url)) == [SERVICES[name].shown]


def test_a_missing_key_stops_the_run_before_it_starts(monkeypatch):
    monkeypatch.delenv("SERPER_API_KEY", raising=False)
    with serving((200, {})) as (url, _), pytest.raises(InputError, match="set SERPER_API_KEY"):
        Stage(tools=["serper_search"], tool_configs=[{"api_endpoint": url}])


def test_python_runs_in_the_sandbox_for_a_row_that_names_it():
    programs = ["print(6 * 7)", "print('a'); 1 / 0", f"open({os.path.abspath('rows.jsonl')!r})"]
    stage = Stage(rows=[{"tools": ["python"]}])
    good, failing, prying = (
        outputs(one)[0] for one in stage.rollout(*([f"<python>{p}</python>", END] for p in programs))
    )
    assert good == "42" and "FileNotFoundError" in prying
    assert failing.startswith("a\nTraceback") and failing.endswith("division by zero")

    stage = Stage(tools=["python"], tool_configs=[{"timeout": 0.3}])
    (episode,) = stage.rollout(["<python>while True: pass</python>", END])
    assert (outputs(episode), info(episode)["timeouts"]) == (["Timed out after 0.3 seconds."], 1)


def test_the_generic_sandbox_keeps_files_for_one_episode():
    rows = [{"env_config": {"env_name": "generic_sandbox", "files": {"src/a.txt": "one\n"}}}]
    stage = Stage(rows=rows, pool_size=1, max_steps=9, **HERMES)

    def edit(command, **arguments):
        return hermes("str_replace_editor", command=command, path="src/a.txt", **arguments)

    script = [edit("str_replace", old_str="one", new_str="1"), edit("insert", insert_line=1, new_str="2")]
    script += [
        edit("str_replace", old_str="x"),
        hermes("execute_bash", command="echo 3 >> src/a.txt; touch b"),
    ]
    writer, reader = stage.rollout(
        [*script, edit("view"), END], [hermes("execute_bash", command="ls; cat src/*"), END]
    )
    assert outputs(writer)[2:] == ["old_str must occur exactly once, not 0 times.", "", "1\t1\n2\t2\n3\t3"]
    assert outputs(reader) == ["src\none"]


MCP_SERVER = f'''
import os, sys, uvicorn
from mcp.server.mcpserver import MCPServer
from starlette.responses import Response

server = MCPServer("test")

@server.tool()
def divide(a: int, b: int) -> float:
    """Divide a by b."""
    return a / b

@server.tool()
def whoami() -> str:
    return f"{{os.getpid()}} {{os.environ.get('PASSED')}} {{os.environ.get('KEPT')}}"

@server.tool()
def serper_google_webpage_search(query: str, num_results: int = 10) -> dict:
    return {SERVICES["serper_search"].reply!r}

@server.tool()
def semantic_scholar_snippet_search(query: str, year: str | None = None, limit: int = 10) -> dict:
    found = {{"data": [{{"snippet": {{"text": f"{{query}} {{year}} {{limit}}"}}}}]}}
    return {{"message": "Too Many Requests", "code": "429"}} if query == "busy" else found

@server.tool()
def crawl4ai_fetch_webpage_content(url: str) -> dict:
    error = {{"gone": "404", "busy": "BrowserType.launch: Executable doesn't exist"}}.get(url[-4:])
    return {{"url": url, "success": not error, "markdown": "# T" + " " * 2**20, "error": error}}

@server.tool()
def serper_fetch_webpage_content(webpage_url: str) -> dict:
    status = webpage_url[-3:]
    error = "API request failed with status " + status
    error = error if status.isdigit() else "Error fetching webpage content: Max retries exceeded"
    return {{"text": "", "markdown": "", "success": False, "error": error}}

if len(sys.argv) == 1:
    server.run()
else:
    http, sse = server.streamable_http_app(), server.sse_app()
    async def app(scope, receive, send):
        path = scope.get("path", "/mcp")
        statuses = {{"/health": 200, "/busy": 429}}
        if path == "/sse" and (b"authorization", b"Bearer {KEY}") not in scope["headers"]:
            statuses[path] = 401
        if path in statuses:
            return await Response(status_code=statuses[path])(scope, receive, send)
        await (http if path == "/mcp" else sse)(scope, receive, send)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]))
'''


@pytest.fixture(scope="module")
def mcp(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mcp"), free_port()
    (folder / "mcp_test_server.py").write_text(MCP_SERVER)
    url = f"http://127.0.0.1:{port}"
    with server(f"{url}/health", "mcp_test_server", port, env={"PYTHONPATH": str(folder)}):
        yield url


@pytest.mark.parametrize(("path", "transport"), [("mcp", "http"), ("sse", "sse")])
def test_an_mcp_servers_tools_are_listed_and_called(mcp, path, transport, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", KEY)
    options = {"server_url": f"{mcp}/{path}", "transport": transport, "token_env": "MY_TOKEN"}
    options["tool_names"] = ["divide"]
    stage = Stage(tools=["generic_mcp"], tool_configs=[options], chat_template_name="olmo", **HERMES)
    prompt = stage.tokenizer.decode(stage.prompts[0].tokens_P)
    assert "Divide a by b." in prompt and "whoami" not in prompt

    episodes = stage.rollout(*([hermes("divide", a=6, b=b), END] for b in (4, 0, "x")))

    assert outputs(episodes[0]) == ["1.5"]
    assert [(calls(one)[0]["success"], one.error) for one in episodes] == [(True, None), *[(False, None)] * 2]


def test_an_mcp_server_that_cannot_serve_is_named_before_the_run_and_is_an_error_during_it(mcp):
    with pytest.raises(InputError, match=r"has no tool add. It has: divide"):
        Stage(tools=["generic_mcp"], tool_configs=[{"server_url": f"{mcp}/mcp", "tool_names": ["add"]}])
    with pytest.raises(InputError, match=r"--tools generic_mcp: .*its MCP server replied HTTP 429"):
        Stage(tools=["generic_mcp"], tool_configs=[{"server_url": f"{mcp}/busy"}])
    stage = Stage(tools=["generic_mcp"], tool_configs=[{"server_url": f"{mcp}/mcp"}])
    for reply in [(429, ""), (200, ""), (200, "<html>"), (None, "")]:
        with serving(reply) as (url, _):
            stage.spec.tools[0].options.update(server_url=url, timeout=60 if reply[0] else 0.1)
            (episode,) = stage.rollout(["<whoami></whoami>", END])
        assert "its MCP server" in episode.error


def test_an_mcp_command_sees_only_the_variables_passed_and_is_started_again_if_it_dies(monkeypatch):
    Path("server.py").write_text(MCP_SERVER)
    monkeypatch.setenv("PASSED", "yes")
    monkeypatch.setenv("KEPT", "secret")
    options = {"command": sys.executable, "args": ["server.py"], "pass_env": ["PASSED"]}
    stage = Stage(tools=["generic_mcp"], tool_configs=[options])

    async def whoami(runner):
        policy = stage.policy(*[["<whoami></whoami>", END]] * 3)
        (answer,) = {
            outputs(one)[0] for one in await runner.rollout(policy, stage.prompts[0], stage.request(3))
        }
        pid, *variables = answer.split()
        assert variables == ["yes", "None"]
        return int(pid)

    async def twice(runner):
        os.kill(first := await whoami(runner), signal.SIGKILL)
        return first, await whoami(runner)

    first, second = stage.run(twice)
    assert first != second and not Path(f"/proc/{second}").exists()


def test_dr_tulus_server_gives_results_to_cite_and_its_outages_are_errors(mcp):
    stage = Stage(
        tools=["dr_agent_mcp"], tool_configs=[{"server_url": f"{mcp}/mcp"}], tool_parser_type="dr_tulu"
    )
    script = [
        '<call_tool name="google_search">a</call_tool>',
        '<call_tool name="snippet_search" limit="3" year="2024" fieldsOfStudy="Law">b</call_tool>',
        f'<call_tool name="browse_webpage">{PAGE}</call_tool>',
        '<call_tool name="browse_webpage">site.invalid/gone</call_tool>',
    ]

    busy = [script[1].replace(">b<", ">busy<")], [script[3].replace("gone", "busy")]

    episode, *unlucky = stage.rollout([*script, END], *busy)

    web, papers, page, gone = outputs(episode)
    assert web.count("<snippet id=") == 2 and "\nb 2024 3\n</snippet>" in papers
    assert f"</call_tool><tool_output>\n{page}\n</tool_output>\n" in stage.text(episode) and "# T" in page
    assert (gone, episode.error) == ("The page could not be read: 404", None)
    assert "Too Many Requests" in unlucky[0].error and "BrowserType" in unlucky[1].error
    assert stage.requests[0].stop_strings == ("</call_tool>",)


def test_serpers_own_trouble_behind_dr_tulus_server_is_not_put_down_to_the_page(mcp):
    options = {"server_url": f"{mcp}/mcp", "browser": "serper"}
    stage = Stage(tools=["dr_agent_mcp"], tool_configs=[options], tool_parser_type="dr_tulu")
    call = '<call_tool name="browse_webpage">site.invalid/{}</call_tool>'
    episodes = stage.rollout(*([call.format(how), END] for how in (403, 429, "unreachable", 404)))
    assert [bool(one.error) for one in episodes] == [True, True, True, False]
