"""A policy on one device, and its logprobs through packed rows."""

import torch

from grpo_core.learner.backends.olmo_core.policy import OlmoPolicy
from grpo_core.learner.conversion import load_pretrained
from grpo_core.learner.packing import collate, pack, row_length
from grpo_core.models.source import ModelSource


def load(folder):
    policy = OlmoPolicy(ModelSource(folder).hf_config())
    policy.init_weights(device=torch.device("cpu"))
    load_pretrained(policy, ModelSource(folder))
    return policy


def packed_logprobs(policy, samples, share=True, padding=0):
    (row,) = pack(samples, 10_000, share)
    logprobs, _ = policy(collate(row, row_length(row) + padding), temperature=0.7)
    order = [sample for block in row for sample in block]
    by_sample = dict(zip(order, logprobs.split([len(s.response_T) for s in order]), strict=True))
    return [by_sample[sample] for sample in samples]
