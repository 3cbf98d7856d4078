"""The losses and gradients of SFT, DPO and distillation, against TRL's trainers and plain transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import learning, tiny
from support.learning import gradient, relative_error
from torch.nn.utils.rnn import pad_sequence

from grpo_core.learner.updates import sample_logprobs

pytestmark = pytest.mark.usefixtures("one_rank")

SIZES = {"max_seq_length": 50, "pack_length": 100}
PAIRS = tiny.samples((6, [2, 40]), (9, [30, 9]), (3, [1, 17]), (20, [25, 30]))
CONVERSATIONS = tiny.conversations()


def trl_gradient(trainer_name, folder, output, batch, row, prepare=lambda trainer: None, **options):
    trl = pytest.importorskip("trl", reason="needs trl and accelerate, of the `test` extra")
    from datasets import Dataset
    from trl.experimental import cpo

    module = cpo if trainer_name == "CPO" else trl
    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    trainer = getattr(module, f"{trainer_name}Trainer")(
        folder,
        args=getattr(module, f"{trainer_name}Config")(str(output), **options),
        train_dataset=Dataset.from_list([row]),
        processing_class=tiny.tokenizer(),
    )
    prepare(trainer)
    loss = trainer.compute_loss(trainer.model.train(), batch)
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in trainer.model.named_parameters()}


def padded(samples):
    """Token ids, which of them are real, and which are in the loss."""
    ids = [np.concatenate([s.prompt_P, s.response_T]) for s in samples]
    in_loss = [np.concatenate([np.zeros(len(s.prompt_P)), s.loss_mask_T]) for s in samples]
    rows = (ids, map(np.ones_like, ids), in_loss)
    return [pad_sequence([torch.tensor(x).long() for x in one], batch_first=True) for one in rows]


@pytest.mark.slow
def test_sft_equals_trls(model_folder, tmp_path):
    samples = [replace(sample, teacher=None) for sample in CONVERSATIONS]
    ids, real, in_loss = padded(samples)
    batch = {"input_ids": ids, "attention_mask": real, "labels": ids.masked_fill(in_loss == 0, -100)}
    loss, expected = trl_gradient("SFT", model_folder("llama"), tmp_path, batch, {"text": "a"})

    got, metrics = gradient(learning.state(model_folder("llama"), objective="sft", **SIZES), samples)

    assert metrics["loss/total_avg"] == pytest.approx(loss, rel=1e-5)
    assert relative_error(got, expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "beta", "in_trl"),
    [
        ("dpo", 0.1, {"loss_type": "sigmoid"}),
        ("dpo_norm", 5, {"loss_type": "sigmoid_norm"}),
        ("wpo", 0.1, {"loss_type": "sigmoid", "use_weighting": True}),
        ("simpo", 2, {"loss_type": "simpo", "cpo_alpha": 0.0, "simpo_gamma": 2 * 0.3}),
    ],
)
def test_each_preference_loss_equals_trls(model_folder, tmp_path, kind, beta, in_trl):
    def move(trainer):  # or every margin would be 0
        if kind != "simpo":
            trainer.ref_model.model.norm.weight.data *= 0.9

    folder, row = model_folder("llama", head_scale=1.0), {"prompt": "a", "chosen": "b", "rejected": "c"}
    ids, real, in_loss = padded(PAIRS[::2] + PAIRS[1::2])
    batch = {"input_ids": ids, "attention_mask": real, "completion_mask": in_loss}
    if kind == "simpo":
        columns = {"input_ids": ids, "attention_mask": real, "labels": ids.masked_fill(in_loss == 0, -100)}
        halves = {"chosen": slice(4), "rejected": slice(4, None)}
        batch = {f"{side}_{name}": x[half] for name, x in columns.items() for side, half in halves.items()}
    trainer_name = "CPO" if kind == "simpo" else "DPO"
    loss, expected = trl_gradient(trainer_name, folder, tmp_path, batch, row, move, beta=beta, **in_trl)

    state = learning.state(folder, objective="dpo", loss_type=kind, beta=beta, **SIZES)
    state.load_reference()
    state.reference.lm_head.norm.weight.data *= 0.9
    references = sample_logprobs(state, PAIRS, of_reference=True)
    got, metrics = gradient(
        state, [replace(s, reference_logprob=r) for s, r in zip(PAIRS, references, strict=True)]
    )

    assert metrics["loss/total_avg"] == pytest.approx(loss, rel=1e-4)
    assert relative_error(got, expected) < 1e-4


def test_a_pairs_prompt_is_computed_once_which_leaves_the_gradient_as_it_is(model_folder):
    settings = {"objective": "dpo", "loss_type": "simpo", "beta": 2, **SIZES}
    (shared, once), (apart, twice) = (
        gradient(learning.state(model_folder("qwen3"), share_prompts=share, **settings), PAIRS)
        for share in (True, False)
    )
    assert relative_error(shared, apart) < 1e-5
    assert twice["learner_row_tokens"] - once["learner_row_tokens"] == 6 + 9 + 3 + 20


@pytest.mark.parametrize("weight", [1.0, 0.3])
def test_distillation_is_the_kl_to_the_teachers_top_tokens_mixed_with_cross_entropy(model_folder, weight):
    model, losses = tiny.model("qwen2-tied"), []
    for sample in CONVERSATIONS:
        logprobs_TV = tiny.all_logprobs(model, sample.prompt_P, sample.response_T)[sample.loss_mask_T]
        targets_T = torch.tensor(sample.response_T[sample.loss_mask_T]).long()
        loss_T = torch.nn.functional.nll_loss(logprobs_TV, targets_T, reduction="none")
        if sample.teacher:
            tokens_TK, teacher_TK = map(torch.tensor, sample.teacher)
            ours_TK = logprobs_TV.gather(1, tokens_TK.long())
            kl_TK = torch.nn.functional.kl_div(ours_TK, teacher_TK.softmax(dim=1), reduction="none")
            loss_T = weight * kl_TK.sum(dim=1) + (1 - weight) * loss_T
        losses.append(loss_T)
    (loss := torch.cat(losses).mean()).backward()

    state = learning.state(model_folder("qwen2-tied"), objective="sft", distill_weight=weight, **SIZES)
    got, metrics = gradient(state, CONVERSATIONS)

    assert metrics["loss/total_avg"] == pytest.approx(loss.item(), rel=1e-5)
    assert relative_error(got, {name: parameter.grad for name, parameter in model.named_parameters()}) < 1e-4


@pytest.mark.parametrize("use_peft", [False, True])
def test_the_reference_is_the_starting_model_even_after_training(model_folder, use_peft):
    settings = {"objective": "dpo", "beta": 5, "learning_rate": 1e-2, "use_peft": use_peft, **SIZES}
    state, model = learning.state(model_folder("llama"), **settings), tiny.model("llama")
    expected = [tiny.logprobs(model, s.prompt_P, s.response_T).sum().item() for s in PAIRS]
    assert sample_logprobs(state, PAIRS, of_reference=True) == pytest.approx(expected, rel=1e-5)

    gradient(state, PAIRS)
    state.load_reference()

    assert sample_logprobs(state, PAIRS, of_reference=True) == pytest.approx(expected, rel=1e-5)
    assert sample_logprobs(state, PAIRS, of_reference=False) != pytest.approx(expected, rel=1e-2)
