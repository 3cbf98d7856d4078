"""What an environment's `reset` returns is shown to the policy before its first turn."""

import pytest
from support.episodes import END, Stage, info, own_folder  # noqa: F401

from grpo_core import InputError

ROOM = """
class Room:
    def reset(self, shows: str = "'A door.'"):
        return eval(shows)

    def respond(self, text):
        return StepResult("Open.", 1.0, done=True)
"""


def stage_of(row, **settings):
    return Stage(ROOM, [row], tools=["mine.py:Room"], **settings)


def showing(value):
    return {"env_config": {"env_name": "room", "shows": value}}


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({}, "user\nQ\n\nA door."),
        ({"prompt": ""}, "user\nA door."),
        ({"prompt": None, "system": "Play."}, f"system\nPlay.{END}\n<|im_start|>user\nA door."),
        (showing("StepResult('A wall.')"), "user\nQ\n\nA wall."),
        (showing("({'doors': 2}, {'secret': 1})"), 'user\nQ\n\n{"doors": 2}'),
        (showing("None"), "user\nQ"),
    ],
)
def test_it_joins_the_prompt(row, prompt):
    stage = stage_of(row)
    (episode,) = stage.rollout([f"go{END}"])

    assert stage.tokenizer.decode(episode.prompt_P) == f"<|im_start|>{prompt}{END}\n<|im_start|>assistant\n"
    assert stage.requests[0].prompt_P.tolist() == episode.prompt_P.tolist()
    assert episode.turn_rewards == (1.0,) and ("opening" in info(episode)) == (prompt != "user\nQ")


def test_each_episode_has_its_own():
    stage = stage_of(showing("str(__import__('uuid').uuid4())"))
    first, second = stage.rollout(["a"], ["b"])
    assert first.prompt_P.tolist() != second.prompt_P.tolist()


@pytest.mark.parametrize(
    ("row", "error"),
    [
        (showing("1 / 0"), "failed in reset"),
        (showing("'x' * 100"), "longer than --response_length"),
        (showing("None") | {"prompt": ""}, "no prompt"),
    ],
)
def test_an_episode_that_cannot_begin_is_an_error(row, error):
    (episode,) = stage_of(row, response_length=50).rollout(["a"])
    assert error in episode.error and not len(episode.tokens_T)


def test_a_reset_that_returns_nothing_leaves_the_group_one_first_request():
    stage = Stage(ROOM.replace("return eval(shows)", "self.shows = shows"), tools=["mine.py:Room"])
    stage.rollout(["a"], ["b"])
    assert [request.samples for request in stage.requests] == [2]


def test_a_prefill_is_refused():
    with pytest.raises(InputError, match=r"line 1.*reset\(\)"):
        stage_of({"prompt": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "So"}]})
