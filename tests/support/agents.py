"""A user's agent in its real worker process, against the real endpoint."""

import asyncio
import json
import pickle
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np

from grpo_core import RunConfig
from grpo_core.common.rollouts import Completion, Prompt
from grpo_core.engines.interface import Request
from grpo_core.sampling.agents.runner import AgentRunner
from grpo_core.sampling.episode_setup import find_agent, prepare_agent

# ChatML with tools, which like Qwen3's keeps only the reasoning that follows the user's last message.
TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\n' ~ tools | map(attribute='function.name') | join(' ') }}
{{- ' <tool_call><|im_end|>\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' }}
{%- if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}
{{- '<think>' ~ m.reasoning_content ~ '</think>' }}{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}{{ '<tool_call>' ~ call.function | tojson ~ '</tool_call>' }}{% endfor %}
{{- '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

HEADER = """
import asyncio, json, os, sys, time
import openai

ADD = {"type": "function", "function": {"name": "add", "parameters": {
    "type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}}}

def user(text):
    return {"role": "user", "content": text}

async def ask(client, *messages, **options):
    response = await client.chat.completions.create(model="any", messages=list(messages), **options)
    return response.choices[0].message

def rollout(row, client):
    return globals()[row["play"]](row, client)
"""

# An agent of the Agents SDK with a tool, and then two helpers at once that go on from one reply.
SHOPPER = """
from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

@function_tool
async def add(a: int) -> int:
    return a + 1

async def shopper(row, client, pause=lambda: None):
    provider = OpenAIProvider(openai_client=client, use_responses=row["number"] % 2 == 0)
    config = RunConfig(model_provider=provider)
    agent = Agent(name="a", instructions="add", tools=[add])
    if row["number"] % 4 < 2:
        result = await Runner.run(agent, f"say {row['number']}", run_config=config, max_turns=3)
    else:
        result = Runner.run_streamed(agent, f"say {row['number']}", run_config=config, max_turns=3)
        async for _ in result.stream_events():
            pass
    pause()
    first = await ask(client, user("check"))
    helpers = await asyncio.gather(*(ask(client, user("check"), first, user(side)) for side in "lr"))
    return sum((result.final_output + (helpers[0].content or "")).encode()) % 5
"""


class Theatre:
    """Each function of `code` is an agent, which a row chooses by its `play`. They share one process."""

    def __init__(self, folder, code, tokenizer, function="rollout", **settings):
        (file := Path(folder, "agent.py")).write_text(HEADER + textwrap.dedent(code))
        usual = {"max_prompt_token_length": 300, "response_length": 200, "num_agent_workers": 1}
        self.config = RunConfig().with_settings(usual | {"rollout": f"{file}:{function}"} | settings)
        spec = prepare_agent(self.config, find_agent(self.config.tools), tokenizer)
        self.tokenizer, self.loop, self.sampled = tokenizer, asyncio.new_event_loop(), []

        async def start():
            return AgentRunner(pickle.loads(pickle.dumps(spec)))

        self.runner = self.run(start())

    def run(self, coroutine):
        return self.loop.run_until_complete(asyncio.wait_for(coroutine, 120))

    def close(self):
        self.run(self.runner.close())
        self.loop.close()

    def group(self, play, generate, samples=1, **columns):
        """`sampled` gets each request that the engine is given, with its answer."""

        async def recorded(request):
            completions = await generate(request)
            self.sampled.append((request, completions[0]))
            return completions

        prompt = Prompt("id", np.empty(0, np.int32), (), (), json.dumps({"play": play, **columns}))
        length, stops = self.config.sampling.response_length, (self.tokenizer.eos_token_id,)
        request = Request(prompt.tokens_P, samples, length, self.config.sampling.temperature, 1.0, stops)
        request = replace(request, seed=(columns.get("number", 0),))
        return self.runner.rollout(recorded, prompt, request)

    def play(self, play, *script, **columns):
        """One episode, in whose call number i the policy says `script[i]`."""
        self.sampled.clear()
        self.runner.take_warnings()
        return self.run(self.group(play, self.saying(*script), **columns))[0]

    def saying(self, *script):
        """One token for each character, which is not how the tokenizer would write "hi"."""

        async def generate(request):
            text = script[min(request.seed[-1], len(script) - 1)]
            stops = [stop for stop in request.stop_strings if stop in text]
            said = text[: text.index(stops[0]) + len(stops[0])] if stops else text
            whole = [token for letter in said for token in self.tokenizer.encode(letter)]
            whole += [] if stops else request.stop_token_ids
            tokens = np.array(whole[: request.max_tokens], np.int32)
            reason = "stop" if len(tokens) == len(whole) else "length"
            return [Completion(tokens, np.full(len(tokens), -1, np.float32), np.zeros_like(tokens), reason)]

        return generate

    def texts(self, episode):
        """Each segment's prompt and response, with what is in the loss between brackets."""
        texts = []
        for segment in episode.segments:
            pieces = np.split(segment.tokens_T, np.flatnonzero(np.diff(segment.sampled_T)) + 1)
            decoded = [self.tokenizer.decode(piece) for piece in pieces]
            response = "".join(text if i % 2 else f"[{text}]" for i, text in enumerate(decoded))
            text = self.tokenizer.decode(segment.prompt_P) + response
            texts.append(text.replace("<|im_start|>", "^").replace("<|im_end|>", "$").replace("\n", " "))
        return texts


def calling_model(folder, name, arguments, head_scale=1.0):
    """A tiny random model that often calls a tool, since each of these calls is one of its tokens."""
    from support import tiny

    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    calls = [json.dumps({"arguments": one, "name": name}) for one in arguments]
    tokenizer.add_tokens([f"<tool_call>{call}</tool_call>" for call in calls])
    tokenizer.chat_template = TEMPLATE
    model = tiny.model("llama", head_scale=head_scale, spare_words=len(tokenizer) - len(tiny.VOCABULARY))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def turns_of(segments):
    """From (prompt, response, mask) triples: each stretch in the loss, after all that it follows."""
    turns = []
    for prompt, response, mask in segments:
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
        turns += [([*prompt, *response[:start]], list(response[start:end])) for start, end in edges]
    return sorted(turns)


def turns_sampled(sampled):
    return sorted((list(request.prompt_P), list(completion.tokens_T)) for request, completion in sampled)
