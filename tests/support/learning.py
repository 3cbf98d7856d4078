"""Running our learner, and the same step in plain transformers, on tiny models."""

import shutil
from unittest import mock

import torch
from olmo_core.distributed import parallel

from grpo_core import RunConfig
from grpo_core.algorithm.loss import LossInputs, grpo_loss, loss_denominator
from grpo_core.learner.conversion import gather_weights
from grpo_core.learner.learner import Learner
from grpo_core.learner.sharded_tensors import whole
from grpo_core.learner.state import TrainState
from grpo_core.models.shape import shape_of
from grpo_core.models.source import ModelSource
from grpo_core.objectives.catalogue import objective_class
from grpo_core.planning.hardware import Hardware
from grpo_core.planning.plan import plan
from grpo_core.store.folder import RunFolder
from grpo_core.store.record import RunRecord
from support import tiny

CPU = torch.device("cpu")
BASE = {"max_prompt_token_length": 32, "response_length": 200, "load_ref_policy": False, "beta": 0}
BASE |= {"max_grad_norm": 1e9, "lr_scheduler_type": "constant", "temperature": 0.8}


def config(**settings):
    in_dpo = {"load_ref_policy": True} if settings.get("objective") == "dpo" else {}  # which `beta` needs
    return RunConfig().with_settings(BASE | in_dpo | settings)


def forget_mesh():
    """OLMo-core allows a process one device mesh, and tests build many learners in one."""
    parallel._WORLD_MESH = None


def plan_for(settings, source, device):
    hardware = Hardware(1) if device.type == "cuda" else Hardware(0)
    return plan(settings, shape_of(source.hf_config()), hardware, with_engines=False)


def state(folder, device=CPU, **settings):
    forget_mesh()
    chosen, source = config(**settings), ModelSource(folder)
    return TrainState(chosen, source, device, plan_for(chosen, source, device))


def learner(settings, source, folder, version=0):
    forget_mesh()
    update = objective_class(settings).update()
    return Learner(settings, update, source, folder, CPU, plan_for(settings, source, CPU), version)


def saved_run(state, url):
    """A run's folder, with a checkpoint of version 2."""
    model, run = state.config.model.model_name_or_path, RunFolder(str(url))
    shutil.copytree(model, f"{url}/tokenizer", ignore=shutil.ignore_patterns("*.safetensors"))
    settings = state.config.model_dump(mode="json")
    fingerprint = ModelSource(model).fingerprint()
    run.write_record(
        RunRecord.model_validate(
            {"settings": settings, "model_fingerprint": fingerprint, "stop_token_ids": [tiny.EOS]}
        )
    )
    state.save(run.checkpoints.url(2))
    return run


def weights(policy):
    return {name: tensor.clone() for name, tensor in gather_weights(policy, torch.float32)}


def masters(state):
    """The trained weights, unrounded."""
    return {
        state.policy.hf_name(n): whole(m.detach()).cpu().clone() for n, m in state.optimizer.masters.items()
    }


def moves(weights, start):
    return {name: tensor - start[name] for name, tensor in weights.items()}


def gradient(train_state, samples):
    """The gradient that reaches the optimiser in one step, by Hugging Face name; and the step's metrics."""
    seen, optimizer = {}, train_state.optimizer
    update = optimizer.step

    def remember(*args):
        gradients = optimizer.gradients().items()
        seen.update({train_state.policy.hf_name(name): whole(g).clone() for name, g in gradients})
        update(*args)

    with mock.patch.object(optimizer, "step", remember):
        step = objective_class(train_state.config).update().train
        metrics = step(train_state, samples, 0, train_state.config)
    return seen, metrics


def plain_loss(model, samples, settings, old=None, ref=None):
    """Every sample on its own, with whole logits."""

    def through(other):
        temperature = settings.sampling.temperature
        parts = [tiny.logprobs(other, s.prompt_P, s.response_T, temperature)[s.loss_mask_T] for s in samples]
        return torch.cat(parts)

    new = through(model)
    counts = torch.tensor([s.loss_mask_T.sum() for s in samples])
    inputs = LossInputs(
        new,
        (through(old) if old else new).detach(),
        torch.cat([torch.tensor(s.logprobs_T[s.loss_mask_T]) for s in samples]).to(new.device),
        through(ref).detach() if ref else None,
        torch.tensor([s.advantage for s in samples], dtype=torch.float32)
        .repeat_interleave(counts)
        .to(new.device),
        torch.arange(len(samples)).repeat_interleave(counts).to(new.device),
    )
    return grpo_loss(inputs, loss_denominator(len(new), settings.loss, len(samples)), settings.loss).value


def plain_gradient(model, samples, settings):
    plain_loss(model, samples, settings).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def relative_error(got, expected):
    """Of the worst tensor. One that is nearly zero, such as a key bias, is judged against the whole."""
    assert got.keys() == expected.keys()
    floor = 1e-3 * torch.stack([tensor.norm() for tensor in expected.values()]).norm()
    return max(
        ((got[name] - want).norm() / max(want.norm(), floor)).item() for name, want in expected.items()
    )
