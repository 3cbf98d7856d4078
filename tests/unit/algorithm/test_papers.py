"""Each paper's settings in docs/algorithm.md give the loss and gradient of TRL's trainers."""

import re
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from support import learning, tiny
from support.paths import ROOT
from torch.nn.utils.rnn import pad_sequence

from grpo_core.config.loading import load_config

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]

DOCS = (ROOT / "docs/algorithm.md").read_text()
FLAGS = dict(re.findall(r"^\| (.+) \(arXiv:\S+\) \| `(.+?)`", DOCS, re.MULTILINE))
SAMPLES = tiny.samples((6, [2, 40, 1, 25]), (6, [30, 9, 17, 3]))
LENGTH = 40
IN_TRL = {
    "GRPO": {"loss_type": "grpo", "beta": 0.04, "use_bias_correction_kl": False},
    "DAPO": {"loss_type": "dapo", "epsilon_high": 0.28},
    "Dr. GRPO": {"loss_type": "dr_grpo"},
    "CISPO": {"loss_type": "cispo", "epsilon_high": 1.272},
    "GSPO": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
    "RLOO": {"beta": 0.0},
}


def trl_loss(paper, model, reference, samples, folder):
    trl = pytest.importorskip("trl", reason="needs trl and accelerate, of the `test` extra")
    trainer_type, config_type = (
        (trl.RLOOTrainer, trl.RLOOConfig) if paper == "RLOO" else (trl.GRPOTrainer, trl.GRPOConfig)
    )
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    options |= {"num_generations": 4, "max_completion_length": LENGTH, "temperature": 0.8}
    trainer = trainer_type(
        model,
        lambda completions, **_: [0.0] * len(completions),
        config_type(str(folder), **options, **IN_TRL[paper]),
        Dataset.from_dict({"prompt": ["a"]}),
        processing_class=tiny.tokenizer(),
    )
    trainer.current_gradient_accumulation_steps = 1

    def padded(arrays):
        return pad_sequence([torch.as_tensor(array) for array in arrays], batch_first=True)

    prompts, mask = padded(s.prompt_P for s in samples).long(), padded(s.loss_mask_T for s in samples).long()
    old = padded(s.logprobs_T for s in samples)
    with torch.no_grad():
        ref = padded([tiny.logprobs(reference, s.prompt_P, s.response_T, 0.8) for s in samples])
    batch = {
        "prompt_ids": prompts,
        "prompt_mask": torch.ones_like(prompts),
        "completion_ids": padded(s.response_T for s in samples).long(),
        "completion_mask": mask,
        "advantages": torch.tensor([s.advantage for s in samples]),
        "old_per_token_logps": old,
        "old_logps": old.sum(dim=1),
        "ref_per_token_logps": ref,
        "num_items_in_batch": mask.sum(),
    }
    loss = trainer.compute_loss(trainer.model.train(), batch)
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in trainer.model.named_parameters()}


def test_every_paper_in_the_docs_is_compared():
    assert FLAGS.keys() == IN_TRL.keys()


@pytest.mark.parametrize("paper", IN_TRL)
def test_loss_and_gradient_equal_trls(model_folder, tmp_path, paper):
    model, reference = tiny.model("llama"), tiny.model("llama")
    random = torch.Generator().manual_seed(0)
    samples = []
    for sample in SAMPLES:  # from an older policy, so that some ratios are clipped and some are not
        exact = tiny.logprobs(model, sample.prompt_P, sample.response_T, 0.8).detach()
        older = exact + 0.3 * torch.randn(len(exact), generator=random)
        samples.append(replace(sample, logprobs_T=older.numpy()))
    reference.model.norm.weight.data *= 0.9
    expected_loss, expected = trl_loss(paper, model_folder("llama"), reference, samples, tmp_path)

    settings = load_config(None, FLAGS[paper].split()).loss.model_dump()
    settings |= {"use_vllm_logprobs": True, "use_rho_correction": False, "load_ref_policy": True}
    settings |= {"loss_denominator": len(samples) * LENGTH} if paper == "Dr. GRPO" else {}
    sizes = {"max_prompt_token_length": 6, "response_length": LENGTH, "pack_length": 50}  # four rows
    state = learning.state(model_folder("llama"), **settings, **sizes)
    state.reference.lm_head.norm.weight.data *= 0.9
    got, metrics = learning.gradient(state, samples)

    assert metrics["loss/total_avg"] == pytest.approx(expected_loss, rel=1e-4)
    assert learning.relative_error(got, expected) < 1e-4
    assert 0 < metrics["policy/clipfrac_avg"] < 1
