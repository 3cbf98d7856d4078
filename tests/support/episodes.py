"""Episodes from real rows and settings, with a policy that says what it is told to."""

import asyncio
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpo_core import RunConfig
from grpo_core.common.retries import RetryPolicy
from grpo_core.common.rollouts import Completion
from grpo_core.config.named_templates import NAMED_TEMPLATES
from grpo_core.data.prompts import load_prompts
from grpo_core.engines.interface import Request
from grpo_core.envs import instance
from grpo_core.envs.toolbox import Toolbox
from grpo_core.sampling.episode import EpisodeRunner
from grpo_core.sampling.episode_setup import prepare_episodes

END = "<|im_end|>"
QUESTION = {"role": "user", "content": "Q"}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(instance, "RETRIES", RetryPolicy((0.001, 0.001)))


def chat_tokenizer(template=NAMED_TEMPLATES["chatml"]):
    """One token per byte, and one more for "hi"."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "hi"]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, [("h", "i")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", END])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, chat_template=template)


# Each writes a result only after its call, and under its name. A turn that calls ends with `END` here.
CHANNELS = {
    "vllm_gpt_oss": r"""
{{- 'tools' if tools }}{% set last = namespace(name=none) %}
{%- for m in messages %}{% if m.tool_calls %}{% set last.name = m.tool_calls[0].function.name %}
{{- '<|start|>assistant<|channel|>analysis<|message|>' ~ m.thinking ~ '<|end|>' if m.thinking }}
{{- '<|start|>assistant to=functions.' ~ last.name ~ '<|channel|>commentary json<|message|>' }}
{{- m.tool_calls[0].function.arguments | tojson ~ eos_token }}{# for <|call|> #}
{%- elif m.role == 'tool' %}{{ '<|start|>functions.' + last.name + '<|message|>' + m.content + '<|end|>' }}
{%- else %}{{ '<|start|>' ~ m.role ~ '<|message|>' ~ m.content ~ '<|end|>' }}{% endif %}{% endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}""",
    "vllm_gemma4": r"""
{{- 'tools' if tools }}
{%- for m in messages if m.role != 'tool' %}{{ '<|turn>' ~ m.role ~ ' ' ~ m.content }}
{{- '<|channel>thought ' ~ m.reasoning_content ~ '<channel|>' if m.reasoning_content }}
{%- for call in m.tool_calls or [] %}{{ '<|tool_call>call:' ~ call.function.name ~ '{' }}
{%- for key, value in call.function.arguments.items() %}{{ key ~ ':' ~ value | tojson }}{% endfor %}
{{- '}<tool_call|>' }}{% endfor %}{{ eos_token if m.tool_calls else '<turn|>' }}
{%- for call in m.tool_calls or [] %}{% for result in messages if result.tool_call_id == call.id %}
{{- 'response:' ~ call.function.name ~ '{' ~ result.content ~ '}' }}{% endfor %}{% endfor %}{% endfor %}
{{- '<|turn>assistant ' if add_generation_prompt and messages[-1].role == 'user' }}""",
}


class Stage:
    """`code` is saved as mine.py. Each of `rows` is a row's columns, besides its question."""

    def __init__(self, code="", rows=({},), tokenizer=None, file=None, **settings):
        Path("mine.py").write_text(f"from grpo_core.envs import *\n{code}")
        Path("rows.jsonl").write_text("".join(json.dumps({"prompt": "Q", **row}) + "\n" for row in rows))
        data = {"dataset_mixer_list": [file or "rows.jsonl", 1.0], "max_prompt_token_length": 4000}
        self.config = RunConfig().with_settings(data | {"response_length": 2000} | settings)
        self.tokenizer = tokenizer or chat_tokenizer()
        toolbox = Toolbox(self.config.tools)
        self.prompts = load_prompts(self.config.data, self.tokenizer, "train", toolbox=toolbox)
        spec = prepare_episodes(self.config, toolbox, self.prompts.tools, self.tokenizer)
        self.spec = pickle.loads(pickle.dumps(spec))
        self.requests = []

    def request(self, samples, row=0):
        length, stops = self.config.sampling.response_length, (self.tokenizer.eos_token_id,)
        return Request(self.prompts[row].tokens_P, samples, length, stop_token_ids=stops, seed=(7,))

    def policy(self, *scripts):
        """Sample i says `scripts[i][t]` in turn t, under policy version t. A list is taken as token ids."""

        async def generate(request):
            self.requests.append(request)
            first, turn = request.seed[1:] or (0, 0)
            return [self._say(scripts[first + i][turn], turn, request) for i in range(request.samples)]

        return generate

    def _say(self, text, version, request):
        whole = self.tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else text
        tokens = np.array(whole[: request.max_tokens], np.int32)
        reason = "stop" if len(tokens) == len(whole) else "length"
        return Completion(tokens, np.full(len(tokens), -1, np.float32), np.full_like(tokens, version), reason)

    def run(self, use):
        async def main():
            runner = EpisodeRunner(self.spec)
            try:
                return await asyncio.wait_for(use(runner), 120)
            finally:
                await runner.close()

        return asyncio.run(main())

    def rollout(self, *scripts, row=0):
        request = self.request(len(scripts), row)
        return self.run(lambda runner: runner.rollout(self.policy(*scripts), self.prompts[row], request))

    def text(self, completion):
        return self.tokenizer.decode(completion.tokens_T)


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>{END}"


def info(completion):
    return json.loads(completion.tool_info)


def calls(completion):
    return [call for turn in info(completion)["turns"] for call in turn["calls"]]


def outputs(completion):
    return [call["output"] for call in calls(completion)]
