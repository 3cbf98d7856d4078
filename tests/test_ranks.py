"""Several gloo ranks do what one does. One spawn runs every scenario, since starting ranks is slow."""

import pickle
import shutil
from datetime import timedelta

import learning
import pytest
import tiny
import torch
import torch.distributed as dist
from learning import gradient, plain_gradient, relative_error
from transformers import AutoModelForCausalLM

from grpo_core.learner.conversion import gather_weights
from grpo_core.learner.learner import Learner, join_ranks
from grpo_core.learner.trainer import train_step
from grpo_core.models.source import ModelSource
from grpo_core.store.folder import RunFolder
from grpo_core.weights.rendezvous import host_store

pytestmark = pytest.mark.slow

RANKS = 3  # no tensor of the tiny models divides evenly by three
TIMEOUT = timedelta(minutes=3)
SAMPLES = tiny.samples((20, [2, 200, 1, 150]), (7, [30, 90]), (31, [5, 180]), (3, [190]))
SETTINGS = {"pack_length": 232, "learning_rate": 1e-3}
MOVING_REFERENCE = {"load_ref_policy": True, "beta": 0.5, "ref_policy_update_freq": 1}
SCENARIOS = {
    "sharded": ("olmo3-sliding", SAMPLES, {}),
    "tied": ("qwen2-tied", SAMPLES, {}),
    "replicated": ("olmo3-sliding", SAMPLES, {"fsdp_num_replicas": RANKS}),
    "fewer samples than ranks": ("olmo3-sliding", SAMPLES[:1], {}),
}


def learner_of(model, run, ranks, version=0):
    learning.forget_mesh()
    config = learning.config(num_learners_per_node=[ranks], **SETTINGS, **MOVING_REFERENCE)
    return Learner(config, ModelSource(model), RunFolder(run), learning.CPU, version)


def second_step(learner):
    train_step(learner.state, SAMPLES, 1, learner.state.config)
    return dict(gather_weights(learner.state.policy, torch.float32))


def rank_main(rank, address, models, run):
    torch.set_num_threads(1)
    join_ranks(address, rank, RANKS, learning.CPU, TIMEOUT)
    results = {}
    for name, (variant, samples, settings) in SCENARIOS.items():
        state = learning.state(models[variant], num_learners_per_node=[RANKS], **SETTINGS, **settings)
        results[name] = gradient(state, samples)

    learner = learner_of(models["qwen2-tied"], run, RANKS)
    train_step(learner.state, SAMPLES, 0, learner.state.config)
    learner._version = 1
    learner.checkpoint(1)
    learner.export(1, "model", (tiny.EOS,))
    learner.gather(1, lambda weights: results.update(after_one=dict(weights)))
    with pytest.raises(ZeroDivisionError) if rank == 0 else torch.no_grad():
        learner.gather(1, lambda weights: next(weights) and 1 / 0)
    results["after_two"] = second_step(learner)
    if rank == 0:
        RunFolder(run).storage.write("results", pickle.dumps(results))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def spawned(model_folder, tmp_path_factory):
    run = str(tmp_path_factory.mktemp("ranks"))
    shutil.copytree(
        model_folder("qwen2-tied"), f"{run}/tokenizer", ignore=shutil.ignore_patterns("*.safetensors")
    )
    _store, address = host_store("127.0.0.1", TIMEOUT)
    models = {variant: model_folder(variant) for variant, _, _ in SCENARIOS.values()}
    torch.multiprocessing.spawn(rank_main, (address, models, run), nprocs=RANKS)
    return run, pickle.loads(RunFolder(run).storage.read("results"))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_ranks_give_one_ranks_gradient_and_metrics(spawned, model_folder, one_rank, scenario):
    variant, samples, _ = SCENARIOS[scenario]
    got, metrics = spawned[1][scenario]
    state = learning.state(model_folder(variant), **SETTINGS)

    assert relative_error(got, plain_gradient(tiny.model(variant), samples, state.config)) < 1e-5
    alone = gradient(state, samples)[1]
    for one in (alone, metrics):
        del one["learner_tokens_per_second_step"]
    assert metrics == pytest.approx(alone, rel=1e-4)
    assert metrics["learner_loss_tokens"] == sum(len(sample.response_T) for sample in samples)


def test_a_tied_model_stays_tied_through_training_and_export(spawned):
    run, results = spawned
    exported = AutoModelForCausalLM.from_pretrained(f"{run}/model")

    torch.testing.assert_close(dict(exported.named_parameters()), results["after_one"], rtol=0, atol=0)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert not torch.equal(exported.lm_head.weight, tiny.model("qwen2-tied").lm_head.weight)


def test_one_rank_goes_on_from_the_checkpoint_of_three(spawned, model_folder, one_rank):
    run, results = spawned

    got = second_step(learner_of(model_folder("qwen2-tied"), run, ranks=1, version=1))

    moves = [
        {name: w[name] - start for name, start in results["after_one"].items()}
        for w in (got, results["after_two"])
    ]
    assert relative_error(*moves) < 1e-2
