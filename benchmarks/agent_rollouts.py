"""The agents of agent_learning.py and agent_speed.py. Their worker processes import only this file."""

import re
from collections.abc import Mapping

from agents import Agent, OpenAIProvider, RunConfig, RunContextWrapper, Runner, function_tool
from openai import AsyncOpenAI

TURNS, REPLY = 4, "go on"


@function_tool
async def catalog(context: RunContextWrapper[Mapping], item: str) -> str:
    """Look an item up."""
    row = context.context
    return row["record"] if item == row["item"] else "The shop does not sell that."


CLERK, WRITER = Agent(name="Clerk", tools=[catalog]), Agent(name="Writer")


def through(client: AsyncOpenAI) -> RunConfig:
    return RunConfig(model_provider=OpenAIProvider(openai_client=client), tracing_disabled=True)


async def clerk(row: Mapping, client: AsyncOpenAI) -> float:
    result = await Runner.run(CLERK, row["task"], context=row, run_config=through(client), max_turns=3)
    return float(re.findall(r"\d+", result.final_output) == [str(row["number"])])


async def writer(row: Mapping, client: AsyncOpenAI) -> None:
    history = row["messages"]
    for _ in range(TURNS):
        if row["way"] == "agents_sdk":
            history = (await Runner.run(WRITER, history, run_config=through(client))).to_input_list()
        else:
            response = await client.chat.completions.create(model="policy", messages=history)
            history.append(response.choices[0].message)
        history.append({"role": "user", "content": REPLY})


class Listener:
    """Gives our own episodes the turns of `writer`."""

    def respond(self, text: str) -> str:
        return REPLY
