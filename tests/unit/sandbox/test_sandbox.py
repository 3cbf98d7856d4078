"""Ordinary bad programs in the real sandbox. Each one ends by itself, and stays small, if a limit fails."""

import asyncio
import os
import socket
import time
import uuid

import psutil
import pytest
from support.sandboxes import no_bubblewrap  # noqa: F401

from grpo_core.common.errors import InputError
from grpo_core.sandbox import bubblewrap
from grpo_core.sandbox.run import Limits, check_sandbox, run_program, run_python

pytestmark = pytest.mark.slow

MIB = 2**20
SPIN = "import time\nend = time.time() + 20\nwhile time.time() < end: pass\nprint('finished')"
CHILDREN = """
import os, time
for started in range(40):
    try:
        if os.fork() == 0:
            time.sleep(10)
            os._exit(0)
    except BlockingIOError:
        break
print(started)
"""


def python(code, **options):
    return asyncio.run(run_python(code, **options))


def running(marker):
    return [one for one in psutil.process_iter(["cmdline"]) if marker in (one.info["cmdline"] or [])]


def assert_ends(marker):
    deadline = time.monotonic() + 10
    while running(marker):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def sleeper(marker):
    return f"import subprocess\nsubprocess.Popen(['sh', '-c', 'sleep 20; true', {marker!r}]"


def test_a_program_gets_its_input_files_and_packages():
    code = "import sys, numpy\nprint(input(), open('a/b.txt').read(), numpy.ones(2).sum())\nsys.exit('é')"
    outcome = python(code, stdin="in\n", files={"a/b.txt": "file"})
    assert (outcome.stdout, outcome.stderr, outcome.returncode) == ("in file 2.0\n", "é\n", 1)
    assert not outcome.timed_out
    missing = asyncio.run(run_program(["no-such-program"]))
    assert missing.returncode == 127 and "could not start" in missing.stderr


def test_only_a_workdir_lasts_between_calls(tmp_path):
    python("open('kept', 'w').write('1'); open('/tmp/lost', 'w')", workdir=tmp_path)
    look = "import os; print(os.path.exists('kept'), os.path.exists('/tmp/lost'))"
    assert python(look, workdir=tmp_path).stdout == "True False\n"
    assert python(look).stdout == "False False\n"


def test_a_workdir_cannot_fill_the_disk(tmp_path):
    hoard = "import time\nfor n in range(200): open(str(n), 'wb').write(b'x' * 2**20)\ntime.sleep(5)"
    assert (
        "its files took over" in python(hoard, workdir=tmp_path, limits=Limits(memory_bytes=64 * MIB)).stderr
    )


def test_an_endless_loop_is_stopped():
    outcome = python("print('began')\n" + SPIN, limits=Limits(seconds=0.5))
    assert outcome.timed_out and outcome.stdout == "began\n" and outcome.returncode < 0


def test_a_huge_allocation_fails():
    outcome = python("bytearray(256 * 2**20)", limits=Limits(memory_bytes=64 * MIB))
    assert "MemoryError" in outcome.stderr


@pytest.mark.parametrize(
    "hoard",
    [
        "os.fork(); os.fork(); held = b'x' * 30 * 2**20",
        "[open(f'/tmp/{n}', 'wb').write(bytes(2**20)) for n in range(100)]",
    ],
    ids=["children", "files"],
)
def test_memory_is_counted_over_all_processes_and_files(hoard):
    outcome = python(f"import os, time\n{hoard}\ntime.sleep(8)", limits=Limits(memory_bytes=64 * MIB))
    assert "bytes of memory" in outcome.stderr and outcome.returncode < 0


def test_a_file_cannot_grow_for_ever(tmp_path):
    python("open('big', 'wb').write(bytes(4 * 2**20))", limits=Limits(file_bytes=MIB), workdir=tmp_path)
    assert (tmp_path / "big").stat().st_size == MIB


def test_runaway_children_are_refused():
    assert python(CHILDREN, limits=Limits(processes=8)).stdout == "7\n"


def test_runaway_children_are_stopped_where_the_kernel_would_allow_them(monkeypatch):
    monkeypatch.setattr(bubblewrap, "can_become_nobody", lambda: False)
    outcome = python(CHILDREN + "time.sleep(5 * (started > 7))", limits=Limits(processes=8))
    assert outcome.stdout == "7\n" or "over 8 processes" in outcome.stderr


def test_a_child_left_behind_is_ended():
    marker = uuid.uuid4().hex
    assert python(sleeper(marker) + ", start_new_session=True)").returncode == 0
    assert_ends(marker)


def test_a_cancelled_call_ends_its_program():
    marker = uuid.uuid4().hex

    async def cancel():
        call = asyncio.create_task(run_python(sleeper(marker) + ").wait()", limits=Limits(seconds=30)))
        while not running(marker):
            assert not call.done()
            await asyncio.sleep(0.05)
        call.cancel()
        await asyncio.wait([call])

    asyncio.run(cancel())
    assert_ends(marker)


def test_endless_output_is_cut():
    outcome = python("for _ in range(20_000): print('x' * 999)", limits=Limits(output_bytes=5000))
    assert len(outcome.stdout) == 5000 and "printed over 5,000 bytes" in outcome.stderr


def test_files_and_secrets_outside_are_out_of_reach(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_API_KEY", "hush-hush")
    (secret := tmp_path / "secret.txt").write_text("hush-hush")
    assert "FileNotFoundError" in python(f"print(open({str(secret)!r}).read())").stderr
    python(f"import os; os.makedirs({str(tmp_path)!r}, exist_ok=True); open({str(secret)!r}, 'w')")
    assert "hush" not in python("import os; print(os.environ)").stdout
    assert python("import os, sys; print(os.access(sys.prefix + '/lib', os.W_OK))").stdout == "False\n"

    (workdir := tmp_path / "work").mkdir()
    python(f"import os; os.symlink({str(secret)!r}, 'link')", workdir=workdir)
    python("", files={"link": "changed"}, workdir=workdir)
    assert secret.read_text() == "hush-hush"


def test_a_listener_on_loopback_is_out_of_reach():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        outcome = python(f"import socket; socket.create_connection({listener.getsockname()}, 2)")
        assert "ConnectionRefusedError" in outcome.stderr
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_with_no_sandbox_nothing_runs_unless_allowed(no_bubblewrap, tmp_path):
    write = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for refused in (check_sandbox, lambda: python(write)):
        with pytest.raises(InputError, match=r"not installed.*--allow_unsandboxed_code"):
            refused()
    assert not os.listdir(tmp_path)
    python(write, unsandboxed=True)
    assert os.listdir(tmp_path) == ["ran"]
    assert python(SPIN, limits=Limits(seconds=0.2), unsandboxed=True).timed_out


def test_a_broken_bubblewrap_is_no_sandbox(no_bubblewrap, tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(InputError, match=r"does not work here.*No permissions"):
        check_sandbox()


def test_the_sandbox_is_used_wherever_there_is_one():
    assert python("import socket; print(socket.gethostname())", unsandboxed=True).stdout == "sandbox\n"
