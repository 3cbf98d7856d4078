"""A user's own loss and advantage: what they are given, how mistakes are named, and the run's copy."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import learning, tiny
from support.groups import filtered
from support.paths import ROOT

from grpo_core import InputError, RunError
from grpo_core.algorithm.custom import check_custom_code, load_custom
from grpo_core.learner.conversion import gather_weights
from grpo_core.objectives.grpo_update import train_step
from grpo_core.store.code import reference_to_copy, write_copy
from grpo_core.store.storage import Storage

SAMPLES = tiny.samples((6, [2, 19, 1]), (3, [18, 5]))
SMALL = {"max_prompt_token_length": 6, "response_length": 19, "pack_length": 25}


@pytest.fixture
def write(tmp_path):
    def written(text, name="mine.py"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return str(tmp_path / name)

    return written


def test_the_example_in_the_docs_passes_the_checks_and_shapes_advantages(write):
    docs = (ROOT / "docs/algorithm.md").read_text()
    path = write("\ufeff" + re.search(r"```python\n(.+?)```", docs, re.DOTALL)[1].replace("\n", "\r\n"))

    assert len(check_custom_code(learning.config(custom_loss=path, custom_advantage=path))) == 2
    assert filtered([1, None, 5], custom_advantage=path).advantages_G == pytest.approx([-2, 0, 2])


def test_an_advantage_gets_lengths_and_only_groups_with_something_to_compare(write):
    path = write("def advantage(group): return group.rewards * 10 + group.lengths")
    unfiltered = {"custom_advantage": path, "filter_zero_std_samples": False}

    assert filtered([2, 2], **unfiltered).advantages_G.tolist() == [21, 21]
    assert filtered([2, None], **unfiltered).advantages_G.tolist() == [0, 0]
    assert filtered([2, 2], custom_advantage=path).advantages_G.tolist() == [0, 0]


def test_an_advantage_that_is_not_finite_stops_the_run(write):
    path = write("def advantage(group): return [r if r < 5 else float('nan') for r in group.rewards]")
    with pytest.raises(RunError, match=r"finite number for each sample.*\[1. 7.\]"):
        filtered([1.0, 7.0], custom_advantage=path)


@pytest.mark.parametrize(
    ("setting", "text", "reason"),
    [
        ("custom_loss", "def loss(sample) return 1", "does not load: SyntaxError"),
        ("custom_loss", "def other(sample): pass", "no function 'loss'. It defines: other"),
        ("custom_loss", "def loss(new, old): pass", "missing 1 required"),
        ("custom_loss", "def loss(s): return s.new_logprobs.sum()", r"one value a token, \(3,\)"),
        ("custom_loss", "def loss(s): return s.old_logprobs", "has no gradient"),
        ("custom_loss", "def loss(s): return s.new_logprobs.log()", "not finite"),
        ("custom_loss", "def loss(s):\n  return s.new_logprobs - s.ref_logprobs", r"mine.py, line 2"),
        ("custom_advantage", "def advantage(group): return 1", "for each sample"),
        ("custom_advantage", "raise SystemExit", "does not load"),
    ],
)
def test_mistakes_are_named_before_the_run(write, setting, text, reason):
    with pytest.raises(InputError, match=f"--{setting}.*{reason}"):
        check_custom_code(learning.config(**{setting: write(text)}))


@pytest.mark.parametrize("reference", ["absent.py", "absent_module:loss", "loss"])
def test_a_reference_to_nothing_is_named(reference):
    with pytest.raises(InputError, match=f"--custom_loss {reference}"):
        check_custom_code(learning.config(custom_loss=reference))


@pytest.mark.parametrize("spelling", ["mine.py", "mine:loss"])
def test_the_runs_copy_outlives_an_edit_and_a_move(write, tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    write("from helper import SCALE\ndef loss(sample): return SCALE * sample")
    write("SCALE = 2", "helper.py")
    _, code = load_custom("custom_loss", spelling)
    write_copy(code, Storage("run"))
    stored = reference_to_copy(code, str(tmp_path / "run"))

    write("SCALE = 3", "helper.py")
    shutil.move("run", "moved")

    function, again = load_custom("custom_loss", stored, "moved")
    assert function(1) == 2
    assert again.files == code.files
    assert reference_to_copy(load_custom("custom_loss", spelling)[1], str(tmp_path / "run")) != stored


def test_a_loss_over_whole_samples_gives_the_plain_gradient_across_rows(write, model_folder, one_rank):
    path = write("def loss(s): return -s.advantage * s.new_logprobs.cumsum(0) / len(s.new_logprobs)")
    masked = replace(SAMPLES[0], loss_mask_T=np.zeros(2, bool))
    settings = {"custom_loss": path, "loss_denominator": "sample", "use_rho_correction": False}

    got, _ = learning.gradient(learning.state(model_folder("llama"), **settings, **SMALL), [masked, *SAMPLES])

    model = tiny.model("llama")
    for s in SAMPLES:
        new = tiny.logprobs(model, s.prompt_P, s.response_T, 0.8)
        ((-s.advantage * new.cumsum(0) / len(new)).mean() / len(SAMPLES)).backward()
    assert learning.relative_error(got, {name: p.grad for name, p in model.named_parameters()}) < 1e-5


def test_an_infinite_loss_with_a_finite_gradient_is_skipped(write, model_folder, one_rank):
    path = write("def loss(s): return s.new_logprobs + float('inf')")
    state = learning.state(model_folder("llama"), custom_loss=path, **SMALL)

    assert train_step(state, SAMPLES, 0, state.config)["optim/skipped_updates"] == 1
    weights = dict(gather_weights(state.policy, torch.float32))
    torch.testing.assert_close(weights, dict(tiny.model("llama").named_parameters()), rtol=0, atol=0)
