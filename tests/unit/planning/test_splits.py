"""Which GPUs a run takes, how it splits them, and what it advises when nothing fits."""

import json
import re
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.running import write_recipe

from grpo_core import InputError
from grpo_core.config import RunConfig
from grpo_core.config.loading import load_config
from grpo_core.config.naming import run_name
from grpo_core.models.quantising import quantization_config
from grpo_core.models.shape import shape_at_hand
from grpo_core.planning.hardware import AMPERE, GIB, HOPPER, Gpu, capability_of
from grpo_core.planning.needs import model_bytes
from grpo_core.planning.splits import Cluster, choose_split, fewest_gpus
from grpo_flows.cli.main import main

MACHINE, JOINED = Cluster(1, 4, is_own=True), Cluster()
ONE_CARD = "--nodes 1 --gpus_per_node 1 --gpu_gib 22"


def words(size, flags=""):
    return shlex.split(f"--model_name_or_path Qwen/Qwen3-{size} --dataset_mixer_list org/data 1.0 {flags}")


def split(size, flags="", cluster=MACHINE):
    config = load_config(flags=words(size, flags))
    return choose_split(config, shape_at_hand(config.model), cluster, config.objective.needs_engines)


def counts(*args):
    layout = split(*args).layout
    return layout.gpus, layout.learners, layout.engines * layout.engine_width


@pytest.fixture
def planned(capsys):
    def planned(size, flags, status=0):
        assert main(["plan", *words(size, flags), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return planned


def test_a_machines_gpus_are_taken_only_if_they_gain():
    assert counts("4B", "--response_length 8192")[0] == 4
    assert counts("1.7B", "--response_length 16 --max_prompt_token_length 32") == (1, 1, 1)


def test_the_side_with_more_work_gets_more_gpus():
    assert counts("1.7B", "--share_gpus false --response_length 16384") == (4, 1, 3)
    assert counts("1.7B", "--share_gpus false --num_epochs 16") == (4, 3, 1)


@pytest.mark.parametrize(
    ("flags", "on_machine", "on_cluster"),
    [
        ("--single_gpu_mode", (1, 1, 1), (1, 1, 1)),
        ("--num_learners_per_node 2 --vllm_num_engines 2", (4, 2, 2), (4, 2, 2)),
        ("--num_learners_per_node 4 --vllm_num_engines 4", (4, 4, 4), (8, 4, 4)),
        ("--num_learners_per_node 4", (4, 4, 4), (4, 4, 4)),
        ("--vllm_num_engines 3 --share_gpus", (3, 3, 3), (3, 3, 3)),
        ("--vllm_num_engines 2 --weight_transport ipc", (2, 2, 2), (2, 2, 2)),
        ("--sequence_parallel_size 2 --vllm_tensor_parallel_size 2", (4, 2, 2), (4, 2, 2)),
        ("--device cpu --fsdp_shard_degree 2", (3, 2, 1), (3, 2, 1)),
    ],
)
def test_what_the_user_gave_is_kept_and_the_rest_is_chosen_around_it(flags, on_machine, on_cluster):
    assert (counts("1.7B", flags), counts("1.7B", flags, JOINED)) == (on_machine, on_cluster)


def test_on_a_cluster_a_run_takes_the_least_that_fits():
    assert counts("1.7B", "", JOINED) == (1, 1, 1)
    assert counts("1.7B", "--share_gpus false", JOINED) == (2, 1, 1)
    least = split("14B", "--objective sft", JOINED)
    assert not least.misfit
    assert split("14B", f"--objective sft --num_learners_per_node {least.layout.gpus - 1}", JOINED).misfit


def test_rows_are_split_only_for_a_sample_that_needs_it():
    flags = "--objective sft --max_seq_length"
    assert split("8B", f"{flags} 8192").layout.ranks_per_row == 1
    long = split("8B", f"{flags} 400000")
    assert (long.layout.ranks_per_row > 1, long.misfit) == (True, "")
    assert split("8B", f"{flags} 400000 --sequence_parallel_size 1").misfit


def test_a_small_host_rules_out_offloading_but_not_recomputing():
    def on_host(gib, flags=""):
        card = Cluster(1, 1, Gpu(22 * GIB), gib * GIB, is_own=True)
        return split("1.7B", f"--use_peft --response_length 16384 {flags}", card)

    assert (on_host(10).misfit, on_host(10).plan.rows.share_kept < 1) == ("", True)
    assert "of host memory, and has 2." in on_host(2).misfit


def test_a_small_shortage_of_host_memory_is_only_a_warning(planned):
    result = planned("1.7B", f"{ONE_CARD} --use_peft --host_gib 4")
    assert result["fits"] and "of host memory, and has 4." in result["warnings"][-1]


def test_a_run_on_the_cpu_must_fit_the_host(planned):
    result = planned("4B", "--device cpu --host_gib 2", status=2)
    assert result["host_bytes"] > 20 * result["parameters"], "two copies, the gradient and AdamW, in float32"
    (enough,) = re.findall(r"(\d+) GiB of free host memory", *result["advice"])
    assert planned("4B", f"--device cpu --host_gib {enough}")["fits"]


def test_choices_leave_the_runs_name_alone():
    config = load_config(flags=words("4B"))
    chosen = split("4B", "", replace(MACHINE, gpus_per_node=2)).config
    assert chosen != config
    assert run_name(chosen) == run_name(config)


def test_too_few_gpus_for_the_users_counts_is_a_misfit():
    assert re.match(
        "The run needs 6 GPUs.*has 4", split("1.7B", "--vllm_num_engines 5 --share_gpus false").misfit
    )
    assert fewest_gpus(load_config(flags=["--vllm_num_engines", "5", "--share_gpus", "false"]), True) == 6


def test_only_idle_gpus_are_used_unless_there_are_too_few():
    from grpo_core.cluster.choosing import usable_gpus

    def card(taken, total=80, name="H100"):
        return Gpu((total - taken) * GIB, name=name, taken_bytes=taken * GIB)

    cards = {"0": card(30), "1": card(0), "5": card(1), "6": card(0), "7": card(0, 4, "T400")}
    assert list(usable_gpus(cards, 1)) == ["1", "6"]
    assert list(usable_gpus(cards, 3)) == ["1", "5", "6"]
    assert list(usable_gpus({"0": card(58), "1": card(70)}, 1)) == ["0"]
    assert usable_gpus({}, 1) == {}


def test_the_plan_gives_what_training_would_choose_and_a_time(planned):
    result = planned("1.7B", f"{ONE_CARD} --max_train_steps 50")
    assert (result["fits"], result["gpus"], result["advice"]) == (True, 1, [])
    assert result["layout"] == str(split("1.7B", "", Cluster(1, 1, Gpu(22 * GIB), is_own=True)).plan)
    assert result["chosen"]["share_gpus"]
    assert "share_gpus" not in result["settings"]
    assert result["run_seconds"] == 50 * result["step_seconds"]
    assert planned("1.7B", f"{ONE_CARD} --gpu_name L4")["step_seconds"] > 2 * result["step_seconds"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "flags", "expected"),
    [
        ("8B", ONE_CARD, ["--use_peft --load_in_4bit", "such GPUs"]),
        ("14B", f"{ONE_CARD} --use_peft", ["--load_in_4bit"]),
        ("4B", f"{ONE_CARD} --use_peft --response_length 131072", ["--response_length"]),
        ("1.7B", f"{ONE_CARD} --offload_optimizer false", ["--offload_optimizer none"]),
        ("8B", "--nodes 1 --gpus_per_node 1 --host_gib 80", ["adamw_8bit", "of free host memory"]),
        ("8B", "--nodes 1 --gpus_per_node 1 --disk_gib 250", ["--keep_last_n_checkpoints 1"]),
        ("4B", f"{ONE_CARD} --disk_gib 50", ["--use_peft", "such GPUs, with"]),
        ("8B", f"{ONE_CARD} --disk_gib 10", ["of free disk, with --use_peft", "such GPUs and"]),
        ("14B", "--gpus_per_node 8 --gpu_gib 22 --engine builtin", ["--engine auto"]),
    ],
)
def test_every_piece_of_advice_makes_the_run_fit(size, flags, expected, planned):
    result = planned(size, flags, status=2)
    assert result["fits"] is False
    assert all(any(part in advice for advice in result["advice"]) for part in expected), result["advice"]
    for advice in result["advice"]:
        advice = re.sub(r"(\d+) GiB of free (host|disk)( memory)?", r"--\2_gib \1", advice)
        advice = re.sub(r", 8 to a node|, with| and", "", advice)
        if more := re.match(r"(\d+) such GPUs", advice):
            gpus = int(more[1])
            advice = advice.replace(more[0], f"--nodes {-(-gpus // 8)} --gpus_per_node {min(gpus, 8)}")
        assert set(advice.split()).isdisjoint({"--use_peft"} & set(flags.split()))
        assert planned(size, f"{flags} {advice}")["fits"], advice


def test_every_shortage_is_said_at_once(planned):
    misfit = planned("4B", f"{ONE_CARD} --host_gib 1 --disk_gib 50", status=2)["warnings"][-1]
    assert re.search("of a GPU that has 22.*of host memory, and has 1.*of disk, and has 50", misfit)


@pytest.mark.parametrize(
    ("capability", "names"),
    [
        (AMPERE - 1, "T4,Tesla P100-PCIE-16GB,P40,K80,V100S,Quadro RTX 8000,TITAN RTX,GTX 1080 Ti,rtx2080"),
        (AMPERE, "A100-SXM4-80GB,A10G,L4,L40S,RTX A2000,RTX 6000 Ada,RTX 3060,rtx4090,RTX PRO 6000,B200"),
        (HOPPER, "H100 PCIe,GH200,H800,H20"),
        (None, "MI300X,RTX 6000"),
    ],
)
def test_a_cards_name_gives_its_generation(capability, names):
    assert {name: capability_of(name) for name in names.split(",")} == dict.fromkeys(
        names.split(","), capability
    )


@pytest.mark.parametrize("flag", ["--gpu_gib", "--host_gib", "--disk_gib"])
def test_less_than_a_byte_is_too_little(flag, planned):
    assert planned("1.7B", f"{ONE_CARD} {flag} 1e-12", status=2)["fits"] is False


QWEN = {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36}
QWEN |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 151_936}
HYBRID = {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"] * 18}
HYBRID |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
MIXTURE = {"model_type": "mixtral", "num_hidden_layers": 12, "num_local_experts": 4}
LORA_IN_4_BITS = "--use_peft --load_in_4bit"
ADAPTER = {"base_model_name_or_path": "Qwen/Qwen3-8B", "peft_type": "LORA", "r": 8, "lora_alpha": 16}


@pytest.fixture
def plan_of(tmp_path, capsys):
    """The exit status and the standard error, for a model that has only these files."""

    def plan_of(flags, **files):
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        status = main(["plan", *words("", f"--model_name_or_path {tmp_path} {ONE_CARD} {flags}")])
        return status, capsys.readouterr().err

    return plan_of


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (HYBRID, ""),
        ({}, "--gpu_name T4"),
        ({"intermediate_size": 12_296}, ""),
        pytest.param({"model_type": "mistral", "intermediate_size": 12_296}, "", marks=pytest.mark.slow),
        pytest.param({"model_type": "gpt2"}, "", marks=pytest.mark.slow),
        pytest.param(MIXTURE, "", marks=pytest.mark.slow),
    ],
)
def test_four_bits_are_neither_advised_nor_planned_where_a_run_would_refuse_them(config, flags, plan_of):
    status, error = plan_of(f"{flags} --num_learners_per_node 1", config=QWEN | config)
    assert status == 2 and "needs at least" in error and "load_in_4bit" not in error
    status, error = plan_of(f"{flags} {LORA_IN_4_BITS}")
    assert status == 2 and re.search("load_in_4bit (takes only dense|needs bfloat16)", error)


def test_quantised_weights_are_planned_only_as_a_run_would_take_them(plan_of):
    awq = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
    assert "needs --load_in_4bit and --use_peft" in plan_of("--use_peft", config=QWEN | awq)[1]
    assert plan_of(LORA_IN_4_BITS) == (0, "")
    other = {"quantization_config": {"quant_method": "bitsandbytes"}}
    assert "is quantised with bitsandbytes" in plan_of(LORA_IN_4_BITS, config=QWEN | other)[1]


@pytest.mark.parametrize(
    ("quantization", "full", "in_four_bits"),
    [({}, 1, 1), ({"quant_method": "awq", "bits": 4}, 0, 2), (quantization_config(128, []), 0, 1)],
)
def test_the_disk_holds_only_the_copies_of_the_model_that_a_run_makes(quantization, full, in_four_bits):
    config = RunConfig().with_settings({"model_name_or_path": "Qwen/Qwen3-32B", "load_in_4bit": True})
    found = model_bytes(config, shape_at_hand(config.model), quantization)
    assert found / GIB == pytest.approx(61 * full + 18.8 * in_four_bits, abs=0.2)


def test_an_adapter_is_planned_at_its_own_rank(plan_of):
    assert plan_of(f"{LORA_IN_4_BITS} --disk_gib 60", adapter_config=ADAPTER)[0] == 0
    assert "of disk" in plan_of(f"{LORA_IN_4_BITS} --disk_gib 60", adapter_config=ADAPTER | {"r": 256})[1]


@pytest.mark.parametrize(
    ("changes", "flags", "reason"),
    [
        ({}, "--lora_r 32", "--lora_r is 32, but the adapter"),
        ({}, "--lora_target_modules q_proj", "has ['up_proj']"),
        ({"use_rslora": True}, "", "has use_rslora"),
        ({"use_dora": True}, "", "has use_dora"),
    ],
)
def test_an_adapter_that_a_run_would_refuse_is_not_planned(changes, flags, reason, plan_of, tmp_path):
    factor = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
    save_file({factor: np.zeros((8, 4096), np.float32)}, tmp_path / "adapter_model.safetensors")
    status, error = plan_of(f"{LORA_IN_4_BITS} {flags}", adapter_config=ADAPTER | changes)
    assert status == 2 and reason in error


def test_an_adapter_from_a_four_bit_base_is_planned_and_advised_only_on_one(plan_of):
    status, error = plan_of("--use_peft --gpu_gib 80", adapter_config=ADAPTER, base_quantization={})
    assert status == 2 and "was trained on a 4-bit base" in error
    advice = plan_of("--gpu_gib 40")[1].splitlines()
    assert [line.strip() for line in advice if "--use_peft" in line] == [LORA_IN_4_BITS]


def test_an_adapter_beside_a_whole_model_is_passed_over(plan_of, tmp_path):
    (tmp_path / "model.safetensors").touch()
    assert plan_of(LORA_IN_4_BITS, config=QWEN, adapter_config=ADAPTER | {"use_dora": True}) == (0, "")


def test_a_published_size_is_taken_only_for_weights_in_the_published_format(planned):
    assert planned("4B-Instruct-2507", "")["fits"]
    assert planned("8B-AWQ", "--use_peft")["fits"] is None


@pytest.mark.parametrize(
    ("text", "reason"), [(None, "has no config.json"), ('{"a":', "not valid JSON"), ("[1]", "a JSON object")]
)
def test_a_folder_without_a_sound_config_is_a_mistake(text, reason, plan_of, tmp_path):
    if text:
        (tmp_path / "config.json").write_text(text)
    status, error = plan_of("")
    assert status == 2 and reason in error


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--max_steps 50", "The length of the run is --max_train_steps."),
        ("--reward_functions absent.py", "absent.py: no such file."),
        ("--gpu_name Mystery", "--gpu_name Mystery is not known"),
        ("--task_timeout 20", "could outlast --task_timeout"),
    ],
)
def test_what_may_be_a_mistake_is_marked_as_a_warning(flags, warning, plan_of):
    status, error = plan_of(f"{LORA_IN_4_BITS} {flags}", config=QWEN)
    assert status == 0 and error.startswith("Warning: ") and warning in error


@pytest.mark.slow
def test_a_start_warns_of_a_small_disk_and_refuses_one_that_holds_no_checkpoint(
    tmp_path, model_folder, monkeypatch, caplog
):
    from grpo_core.run.preflight import check_disk
    from grpo_core.run.setup import check_run

    setup = check_run(load_config(write_recipe(tmp_path, model_folder("llama"), max_train_steps=10)))
    usage, checkpoint = shutil.disk_usage(tmp_path), 12 * setup.inputs.shape.parameters

    def check_with(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))
        caplog.clear()
        check_disk(setup)
        return caplog.text

    assert check_with(5 * checkpoint) == ""
    assert "--keep_last_n_checkpoints 1" in check_with(3 * checkpoint)
    with pytest.raises(InputError, match=r"(?s)the disk of --output_dir.*--checkpoint_state_freq -1"):
        check_with(checkpoint - 1)
