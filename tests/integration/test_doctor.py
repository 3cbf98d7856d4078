"""`grpo doctor` passes on a sound machine, and each of its checks fails when its own part is broken."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.running import grpo

from grpo_core import RunConfig, RunError
from grpo_core.cluster import doctor as checks
from grpo_core.common.errors import GrpoError
from grpo_core.planning import plan as planning
from grpo_core.weights.collectives import check_collectives

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("collective", "name"),
    [
        ("all_gather_into_tensor", "all-gather"),
        ("reduce_scatter_tensor", "reduce-scatter"),
        ("all_to_all_single", "all-to-all"),
        ("all_reduce", "all-reduce"),
    ],
)
def test_one_wrong_value_in_a_collective_is_found(collective, name, one_rank, monkeypatch):
    device, sound = torch.device("cuda:0" if torch.cuda.is_available() else "cpu"), getattr(dist, collective)
    assert check_collectives(device) > 0

    def faulty(result, *given):
        sound(result, *given)
        result[1000] += 1

    monkeypatch.setattr(dist, collective, faulty)
    with pytest.raises(RunError, match=f"On rank 0, {name} gave 1 wrong"):
        check_collectives(device)


@pytest.mark.long
def test_the_command_prints_a_line_for_each_check_and_leaves_nothing_behind(tmp_path):
    places = {name: str(tmp_path / name) for name in ("TMPDIR", "XDG_CACHE_HOME")}
    for place in places.values():
        os.mkdir(place)
    before = set(Path("/tmp").glob("grpo-doctor-*"))
    flags = ["--use_peft", "--device", "cpu", "--output_dir", tmp_path / "new/runs"]
    command = grpo("doctor", "quickstart_sft", *flags, env=places).finish()

    *lines, verdict = command.stdout.splitlines()
    names = ["storage", "layout", "nodes", "collectives", "start", "gradient", "checkpoint"]
    assert [line.split()[:2] for line in lines] == [["ok", name] for name in names]
    assert verdict == "All checks have passed."
    assert not (tmp_path / "new").exists()
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    assert set(Path("/tmp").glob("grpo-doctor-*")) <= before
    assert command.processes() == []


@pytest.mark.long
def test_a_failure_gives_its_check_its_cause_and_its_cure(tmp_path):
    (tmp_path / "file").touch()
    command = grpo("doctor", "--output_dir", tmp_path / "file/runs").finish(2)
    assert command.stdout == "FAILED  storage\n"
    assert "Not a directory" in command.stderr
    assert "in which this user can create and delete files" in command.stderr

    flags = ["--device", "gpu", "--output_dir", tmp_path / "runs"]
    command = grpo("doctor", *flags, env={"CUDA_VISIBLE_DEVICES": ""}).finish(2)
    assert command.stdout.endswith("FAILED  layout\n")
    assert "this machine has none" in command.stderr
    assert os.listdir(tmp_path) == ["file"]


@contextmanager
def missing(path):
    path.rename(aside := path.with_name("aside"))
    yield
    aside.replace(path)


@pytest.fixture
def on_two_shared_gpus(tmp_path, monkeypatch):
    """Ray places the actors on two GPUs that are not there, and they then compute on the CPU."""
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2}')
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    settings = {"share_gpus": True, "engine": "builtin", "weight_transport": "cpu", "model_dtype": "float32"}
    with ExitStack() as stack:
        doctor = checks.Doctor(RunConfig().with_settings(settings | {"output_dir": str(tmp_path)}), stack)
        doctor.check_storage()
        assert doctor.check_layout() == "2 shared GPUs, with 2 learners and 2 built-in engines"
        on_gpus, placement = planning.choose_layout, doctor._placement
        monkeypatch.setattr(planning, "choose_layout", lambda *args: replace(on_gpus(*args), on_gpu=False))
        on_cpu = planning.plan(placement.config, doctor._setup.inputs.shape, placement.plan.hardware)
        doctor._placement = replace(placement, plan=on_cpu)
        yield doctor
    assert os.listdir(tmp_path) == []


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_each_check_fails_for_its_own_fault_and_passes_without_it(on_two_shared_gpus, monkeypatch):
    doctor = on_two_shared_gpus
    run, weights_file = Path(doctor._setup.folder.url), doctor._scratch / "model/model.safetensors"

    with missing(run / "run.json"), pytest.raises(RunError, match=r"The node \S+ cannot see"):
        doctor.check_nodes()
    assert doctor.check_nodes().startswith("1 node")

    class Unplugged(checks._BareRank):
        def exchange(self, *args):
            os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
            return super().exchange(*args)

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"collectives.*absent0"):
        patch.setattr(checks, "_BareRank", Unplugged)
        doctor.check_collectives()
    assert doctor.check_collectives().startswith("exact on 2 ranks")

    with missing(weights_file), pytest.raises(GrpoError, match=r"model\.safetensors"):
        doctor.check_start()
    doctor._running.close()
    doctor.check_start()
    workers = doctor.workers

    doctor.check_logprobs(), doctor.check_gradient()
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"norm is 50\.00% from"):
        patch.setitem(doctor._metrics[0], "optim/grad_norm", doctor._metrics[0]["optim/grad_norm"] / 2)
        doctor.check_gradient()  # as if the ranks' gradients had been averaged, and not summed

    senders = workers.weights._senders
    with monkeypatch.context() as patch, pytest.raises(RunError, match="After an update was sent by cpu"):
        patch.setattr(workers.weights, "_senders", lambda *args: senders(*args[:2], args[2][:1]))
        doctor.check_sync()  # one of the two engines is sent nothing
    assert doctor._metrics[-1]["debug/vllm_vs_local_logprob_diff_max"] > 2 * checks.LOGPROB_LIMIT["bfloat16"]
    with pytest.raises(RunError, match=r"norm is 0\.00% .* cosine of 0\.(9[0-7]|[0-8])"):
        doctor.check_gradient()  # the ranks' weights have now moved in another direction too
    with pytest.raises(RunError, match="With the same weights"):
        doctor.check_logprobs()  # and that engine still has the first ones
    workers.weights._connected = []
    doctor.check_sync()
    pairs = senders("the test", workers.learners.manager.group(), workers.sampling.engines())
    assert [len(engines) for _, engines in pairs] == [1, 1], "each rank feeds the engine on its own GPU"

    save = workers.learners.checkpoint

    def save_and_lose_a_byte(version, wait):
        save(version, wait)
        shard = max(run.glob("checkpoints/*/*.distcp"))
        shard.write_bytes(shard.read_bytes()[:-1])

    monkeypatch.setattr(workers.learners, "checkpoint", save_and_lose_a_byte)
    with pytest.raises(RunError, match=r"could not use the checkpoint: .*distcp is not as it was written"):
        doctor.check_checkpoint()


@pytest.mark.long
def test_a_node_that_lacks_the_model_is_given_it_and_then_rid_of_it(on_two_shared_gpus, tmp_path_factory):
    doctor, elsewhere = on_two_shared_gpus, tmp_path_factory.mktemp("node") / "scratch"
    doctor._on_each_node(checks._visit, elsewhere, {"config.json": b"{}"}, doctor._setup.folder)
    assert (elsewhere / "model/config.json").read_bytes() == b"{}"
    doctor._on_each_node(checks._clear, elsewhere)
    assert not elsewhere.exists()
