"""An engine of either kind, with a sender of weights."""

import asyncio
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch

from grpo_core.common.rollouts import Sample
from grpo_core.engines.interface import Engine, Request
from grpo_core.learner.backends.olmo_core.policy import OlmoPolicy
from grpo_core.learner.conversion import gather_weights
from grpo_core.learner.packing import collate, row_length
from grpo_core.models.source import ModelSource
from grpo_core.weights.transports import WeightSender
from support import tiny

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
PROMPT = np.array([tiny.BOS, *np.random.default_rng(0).integers(3, len(tiny.VOCABULARY), 300)], np.int32)


@dataclass
class Rig:
    """An engine on its own event loop, and a learner's policy to compare it with."""

    engine: Engine
    loop: asyncio.AbstractEventLoop
    source: ModelSource
    policy: OlmoPolicy
    sender: WeightSender | None = None
    absent: Future | None = None
    """The answer of a second engine, which never comes to a transfer."""

    def start(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def generate(self, prompt=PROMPT[:10], samples=4, max_tokens=12, **options):
        return self.start(self.engine.generate(Request(prompt, samples, max_tokens, **options))).result(120)

    def connect(self, transport, workers=(1,)):
        size = max(70_000, *(parameter.numel() for parameter in self.policy.parameters()))
        buffer = torch.empty(size, dtype=torch.bfloat16 if ON_GPU else torch.float32, device=DEVICE)

        def post(index, message):
            return self.absent if index else self.start(self.engine.receive(message))

        self.sender = WeightSender(transport, buffer, post, workers, "127.0.0.1")

    def sync(self, drain=False):
        self.start(self.engine.begin_update(drain)).result(120)
        self.sender.send(self.policy.as_in_files(gather_weights(self.policy, torch.float32)))
        return self.start(self.engine.finish_update(self.engine.version + 1)).result(120)

    def scramble(self, pattern=""):
        for name, parameter in self.policy.named_parameters():
            if pattern in name:
                parameter.data = parameter.data.flip(0) * (0.5 if "norm" in name else 1)

    def gap(self, completions, prompt=PROMPT[:10], temperature=1.0):
        masks = [np.ones(len(c.tokens_T), bool) for c in completions]
        row = [
            [Sample(0, prompt, c.tokens_T, c.logprobs_T, m, 0)]
            for c, m in zip(completions, masks, strict=True)
        ]
        packed = collate(row, row_length(row))
        with torch.no_grad():
            return (self.policy(packed, temperature)[0] - packed.engine_logprobs_T).abs().mean().item()
