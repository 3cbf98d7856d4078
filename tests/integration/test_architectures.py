"""Every causal language model of transformers trains exactly, or is refused with a reason.

Run as a script, this rewrites the lists at the end of docs/models.md, to which the tests hold each outcome.
"""

import re
import sys
import textwrap
import traceback
from collections import defaultdict
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from support import architectures, learning, tiny
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from grpo_core.common.errors import InputError
from grpo_core.learner.admission import admit
from grpo_core.learner.backends.transformers.self_check import self_check
from grpo_core.learner.learner import join_ranks
from grpo_core.learner.updates import sample_logprobs
from grpo_core.models.source import ModelSource
from grpo_core.weights.process_groups import host_store

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[2] / "docs/models.md"
SHARED, PACKED, ALONE = "Packed, with shared prompts", "Packed", "One sample at a time"
UNCHECKED, REFUSED = "Refused, since no small copy of its default config runs", "Refused by the check"
WITH_TOWERS = ["qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "mistral3"]  # which are not in the mapping
EVERY = sorted([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WITH_TOWERS])
ASKED_FOR = [
    "qwen3_moe",
    "olmoe",
    "gpt_oss",
    "gemma3_text",
    "mistral",
    "phi3",
    "smollm3",
    "granite",
    "qwen3_vl",
]
# Capped scores, a head with a bias, latent attention with a router's bias, recurrence, and no causality.
IN_CI = [*ASKED_FOR, "gemma2", "phi", "deepseek_v3", "mamba", "cpmant"]
SAMPLES = tiny.samples((9, [1, 14, 5]), (2, [11, 3]), seed=1)
SETTINGS = {"learner_backend": "transformers", "response_length": 16}


def outcome(model_type, folder):
    try:
        architectures.save(model_type, folder)
        reference = architectures.load(folder)
    except Exception:
        try:
            hf = AutoConfig.for_model(model_type)
        except Exception:
            return UNCHECKED
        assert self_check(hf).abilities is None, "it would be trained, so it needs a tiny model here"
        return UNCHECKED
    try:
        admit(learning.config(**SETTINGS), ModelSource(folder), has_engines=False)
    except InputError as error:
        assert re.search(r"cannot be trained: \w.{20}|lack \w", str(error))
        return UNCHECKED if "does not run" in str(error) else REFUSED

    state = learning.state(folder, **SETTINGS)
    with torch.no_grad():
        expected = [tiny.logprobs(reference, s.prompt_P, s.response_T).sum().item() for s in SAMPLES]
    assert sample_logprobs(state, SAMPLES, of_reference=False) == pytest.approx(expected, abs=1e-3)
    got, _ = learning.gradient(state, SAMPLES)
    plain = learning.plain_gradient(reference, SAMPLES, state.config)
    assert {name for name, gradient in plain.items() if gradient is not None} <= got.keys()
    plain = {name: torch.zeros_like(got[name]) if plain[name] is None else plain[name] for name in got}
    assert learning.relative_error(got, plain) < 2e-3
    return SHARED if state.shares_prompts else PACKED if state.policy.can_pack else ALONE


def documented():
    lists = re.findall(r"^\*\*(.+?) \(\d+\):\*\*\s(.+?)\.$", DOCS.read_text(), re.MULTILINE | re.DOTALL)
    return {name: heading for heading, names in lists for name in re.findall(r"`(.+?)`", names)}


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=[] if name in IN_CI else pytest.mark.long) for name in EVERY]
)
def test_an_architecture_gives_transformers_gradient_or_is_refused(model_type, one_rank, tmp_path):
    found = outcome(model_type, str(tmp_path))
    assert found == documented().get(model_type, found)  # a later transformers has more


def test_most_architectures_train():
    trained = {name for name, heading in documented().items() if heading in (SHARED, PACKED, ALONE)}
    assert len(trained) >= 60 and trained >= set(ASKED_FOR)


def document(outcomes):
    lists = defaultdict(list)
    for name in sorted(outcomes):
        lists[outcomes[name]].append(f"`{name}`")
    paragraphs = [
        textwrap.fill(f"**{heading} ({len(names)}):** {', '.join(names)}.", 140, break_on_hyphens=False)
        for heading in (SHARED, PACKED, ALONE, REFUSED, UNCHECKED)
        if (names := lists[heading])
    ]
    DOCS.write_text(DOCS.read_text().partition(f"**{SHARED}")[0] + "\n\n".join(paragraphs) + "\n")


if __name__ == "__main__":
    _store, address = host_store("127.0.0.1", timedelta(minutes=1))
    join_ranks(address, 0, 1, learning.CPU, timedelta(minutes=1))
    failed = []
    for name in sys.argv[1:] or EVERY:
        try:
            with TemporaryDirectory() as scratch:
                found = outcome(name, scratch)
        except Exception:  # the walk is long, so it goes on
            traceback.print_exc()
            failed.append(name)
        else:
            document(documented() | {name: found})
            print(f"{name}: {found}", flush=True)
    sys.exit(f"Wrong, or not checked: {', '.join(failed)}" if failed else 0)
