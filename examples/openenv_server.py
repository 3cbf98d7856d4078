"""A small OpenEnv server: guess a digit in three tries. Run it in an environment of its own:

uv run --no-project --with openenv examples/openenv_server.py
grpo train examples/openenv.yaml
"""

import argparse
import random
import re
from typing import Any

import uvicorn
from openenv.core.env_server import Environment, create_fastapi_app
from openenv.core.env_server.types import Action, Observation, State


class Say(Action):
    message: str


class Told(Observation):
    message: str


class GuessTheDigit(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    digit = tries = 0

    def reset(self, seed: int | None = None, episode_id: str | None = None, **_: Any) -> Told:
        self.digit, self.tries = random.Random(seed).randrange(10), 0
        return Told(message="Guess my digit, from 0 to 9. Give only the digit.")

    def step(self, action: Say, timeout_s: float | None = None, **_: Any) -> Told:
        self.tries += 1
        guess = re.search(r"[0-9]", action.message)
        if guess and int(guess[0]) == self.digit:
            return Told(message="Right.", reward=1.0, done=True)
        hint = "Give a digit." if not guess else "Higher." if int(guess[0]) < self.digit else "Lower."
        return Told(message=hint, reward=0.0, done=self.tries == 3)

    @property
    def state(self) -> State:
        return State(step_count=self.tries)


parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int, default=8765)
app = create_fastapi_app(GuessTheDigit, Say, Told, max_concurrent_envs=1024)
uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port, log_level="warning")
