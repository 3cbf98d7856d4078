"""An agent of the OpenAI Agents SDK, which must look a price up with a tool.

pip install openai-agents
grpo train examples/agents_sdk.yaml
"""

import re

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool
from openai import AsyncOpenAI


async def rollout(row: dict, client: AsyncOpenAI) -> float:
    @function_tool
    def price(item: str) -> str:
        """Look up what an item costs today."""
        return row["price"] if item.strip().lower() == row["item"] else "The shop does not sell that."

    agent = Agent(name="Shopper", instructions="Use the tool, then answer with one number.", tools=[price])
    config = RunConfig(model_provider=OpenAIProvider(openai_client=client), tracing_disabled=True)
    result = await Runner.run(agent, f"What is the price of {row['item']}?", run_config=config, max_turns=4)
    return float(re.findall(r"\d+", result.final_output)[-1:] == [row["price"]])
