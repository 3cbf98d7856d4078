import ast
import gc
import os
import shutil
import signal
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.update(AWS_EC2_METADATA_DISABLED="true", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
os.environ.update(DO_NOT_TRACK="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
# Tests go two at a time, and torch's idle threads would spin on the other test's core.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")
# Programs that the tests start import `support` too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)])
)
for inherited in (
    "PREFECT_API_URL",
    "PREFECT_API_AUTH_STRING",
    "PREFECT_SERVER_API_AUTH_STRING",
    "RAY_ADDRESS",
):
    os.environ.pop(inherited, None)

gc.set_threshold(50_000)  # at the default, collecting takes a sixth of the time to import torch


def parse_without_collecting(*args, parse=ast.parse, **options):
    """Before Python 3.11.8 and 3.12.2, a parse fails if another begins within it (CPython's gh-106905).

    Only a collection allows that, by running a finaliser or a thread that an earlier test left behind.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return parse(*args, **options)
    finally:
        if was_enabled:
            gc.enable()


ast.parse = parse_without_collecting

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """Tests neither read nor fill the user's own caches, apart from downloaded models."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(user_cache / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect")))
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """`model_folder(variant)` is the path of a saved tiny model."""
    from support import tiny

    @cache
    def saved(variant, **options):
        return tiny.save(tiny.model(variant, **options), tmp_path_factory.mktemp(variant))

    return saved


@pytest.fixture(scope="session")
def architecture_folder(tmp_path_factory):
    """The same for any `model_type` of transformers."""
    from support import architectures

    @cache
    def saved(model_type, **options):
        return architectures.save(model_type, tmp_path_factory.mktemp(model_type), **options)

    return saved


@pytest.fixture(scope="session")
def one_rank():
    """This process as a process group of one."""
    import torch

    from grpo_core.learner.learner import join_ranks
    from grpo_core.weights.process_groups import host_store

    store, address = host_store("127.0.0.1", timedelta(minutes=1))
    join_ranks(
        address, 0, 1, torch.device("cuda:0" if torch.cuda.is_available() else "cpu"), timedelta(minutes=1)
    )
    yield store
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="session")
def vllm_environment():
    """What a process needs to run real vLLM here: on a CPU, the plugin in tests/vllm_cpu."""
    import torch

    if torch.cuda.is_available():
        return {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    paths = [str(Path(__file__).parent / "support/vllm_cpu"), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "TORCHDYNAMO_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
    }


@pytest.fixture(scope="session")
def importing_vllm(vllm_environment):
    """A context for this process's first use of vLLM, which chooses its platform and plugins only once."""

    @contextmanager
    def context():
        with pytest.MonkeyPatch.context() as patch:
            for name, value in vllm_environment.items():
                patch.setenv(name, value)
            if paths := vllm_environment.get("PYTHONPATH"):
                patch.syspath_prepend(paths.split(os.pathsep)[0])
            yield patch

    return context


@pytest.fixture(scope="session")
def s3():
    """The URL of an empty bucket, which this process and its children can use."""
    from support.running import s3_bucket

    with s3_bucket() as (url, environment), pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield url


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory):
    """`grpo serve`, which spares each command starting a server of its own."""
    from support.running import Serve

    command = Serve(tmp_path_factory.mktemp("server"))
    try:
        command.start()
        yield command
    finally:
        command.kill_all()


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
