"""How far a mixture's logprobs are from its engine's, with routing replay and without, on the same samples.

    python benchmarks/routing_gap.py RUN_FOLDER

It reads the run's first step, which the starting model sampled, and prints a line of JSON for each way.
"""

import argparse
import json

import torch

from grpo_core.learner.attention import TILE
from grpo_core.learner.backends.transformers.policy import Abilities, TransformersPolicy
from grpo_core.learner.conversion import load_pretrained
from grpo_core.learner.packing import collate, pack, row_length
from grpo_core.learner.pretrained import resolve_model
from grpo_core.store.folder import RunFolder
from grpo_core.store.schema import SAMPLE_COLUMNS, trained_samples

ROW_TOKENS = 4096


@torch.no_grad()
def main(url: str) -> None:
    table, footer = RunFolder(url).rollouts.read(0, SAMPLE_COLUMNS)
    samples, source = trained_samples(table), resolve_model(footer.config.model)
    if samples[0].routing_TLK is None:
        raise SystemExit("The run stored no routing.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    policy = TransformersPolicy(source.hf_config(), dtype, "sdpa")
    policy.allocate(device)
    load_pretrained(policy, source)
    capacity = max(ROW_TOKENS, footer.config.sizes.max_sample_length)
    rows = [collate(row, row_length(row) + -row_length(row) % TILE) for row in pack(samples, capacity, True)]
    for replays in (True, False):
        policy.adopt(Abilities(packs=True, shares_prompts=True, replays_routing=replays))
        logprobs = [policy(row.to(device), footer.config.sampling.temperature)[0].cpu() for row in rows]
        gaps_T = (torch.cat(logprobs) - torch.cat([row.engine_logprobs_T for row in rows])).abs()
        figures = {"mean": gaps_T.mean(), "p99": gaps_T.quantile(0.99), "max": gaps_T.max()}
        label = {"routing_replay": replays, "tokens": len(gaps_T)}
        print(json.dumps(label | {name: value.item() for name, value in figures.items()}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_folder")
    main(parser.parse_args().run_folder)
