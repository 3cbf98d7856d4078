"""A notebook's function has the same hash in any kernel, and another one after any edit."""

import functools
import json
import os
import pickle
import subprocess
import sys
import threading

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from grpo_core.common.errors import InputError
from grpo_core.common.pickling import pickled
from grpo_core.common.user_code import PICKLE_FILE, PickledCode, describe
from grpo_core.envs.signatures import Signature

CELL = """
import dataclasses, enum, functools, re
from random import choice
import numpy, pydantic

WORDS, PATTERN, TABLE = {"one", "two", "three", "four"}, re.compile("a+"), numpy.arange(3)

class Mood(enum.Enum):
    GLAD = 1

@dataclasses.dataclass
class Scale:
    factor: float = 2.0
    def apply(self, value): return self.factor * value + offset()

class Reply(pydantic.BaseModel):
    number: int = 5
    @pydantic.model_validator(mode="after")
    def checked(self): return self

READER = pydantic.TypeAdapter(Reply)

def offset(): return 0

@functools.cache
def depth(n): return n and 1 + depth(n - 1)

def make(limit, scale=Scale()):
    def reward(text, *, bonus=0):
        known = [word for word in text.split() if word in WORDS or word in {"x", "y", "z"}]
        number = READER.validate_python({}).number
        extra = len(PATTERN.findall(text)) + TABLE[2] + Mood.GLAD.value + number + choice([0])
        return scale.apply(min(len(known), limit)) + depth(3) + extra + bonus
    return reward

reward = make(20)
"""
EDITS = [
    ("make(20)", "make(21)"),
    ('"four"', '"five"'),
    ('"z"', '"w"'),
    ("a+", "b+"),
    ("arange(3)", "arange(4)"),
    ("GLAD = 1", "GLAD = 2"),
    ("= 2.0", "= 3.0"),
    ("self.factor * value", "self.factor / value"),
    ("int = 5", "int = 6"),
    ("return 0", "return 1"),
    ("1 + depth", "2 + depth"),
    ("bonus=0", "bonus=1"),
    ("min(", "max("),
]
IN_ANOTHER_KERNEL = """
import json, pickle, sys
from grpo_core.common.pickling import pickled
cell, content = json.load(sys.stdin)
exec(compile("# a comment\\n\\n" + cell, "/tmp/ipykernel_7/99.py", "exec"))
print(pickled(reward).sha256, pickle.loads(bytes.fromhex(content))("one x aa"))
"""


def run_cell(text, name="<cell 1>"):
    exec(compile(text, name, "exec"), names := {"__name__": "__main__"})
    return names


def loaded(target):
    return PickledCode(PICKLE_FILE, "f", pickled(target).content, "").load()


def test_another_process_gives_the_same_hash_and_the_same_result():
    reward = run_cell(CELL)["reward"]
    code = pickled(reward)
    words, given = [sys.executable, "-c", IN_ANOTHER_KERNEL], json.dumps([CELL, code.content.hex()])
    env = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.run(
        words, input=given, env=env, text=True, stdout=subprocess.PIPE, check=True
    ).stdout
    assert printed.split() == [code.sha256, "16.0"] and reward("one x aa") == 16
    assert pickled(reward).sha256 == code.sha256, "calling it, or pickling it, changed it"


def test_every_edit_gives_another_hash():
    cells = [CELL, *(CELL.replace(old, new) for old, new in EDITS)]
    assert len({pickled(run_cell(cell)["reward"]).sha256 for cell in cells}) == len(cells)


def test_a_tensor_counts_by_its_values():
    import torch

    def over(*values):
        weights = torch.tensor(values, dtype=torch.bfloat16)
        return lambda sample: weights.sum()

    first, same, other = over(1, 2), over(1, 2), over(1, 3)
    assert pickled(first).sha256 == pickled(same).sha256 != pickled(other).sha256


def test_loading_a_copy_leaves_the_notebooks_own_class_alone():
    names = run_cell(CELL)
    assert loaded(names["Scale"]) is not names["Scale"]
    names["offset"] = lambda: 100
    assert names["Scale"]().apply(1) == 102


def test_the_users_own_modules_go_with_it(tmp_path, monkeypatch):
    def reward_with(value):
        (tmp_path / "my_helpers.py").write_text(f"def bonus(): return {value}\n")
        cell = (
            "import my_helpers\nfrom my_helpers import bonus\nreward = lambda: my_helpers.bonus() + bonus()"
        )
        code = pickled(run_cell(cell)["reward"])
        (tmp_path / "my_helpers.py").unlink()
        del sys.modules["my_helpers"]
        return code

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    first, second = reward_with(1), reward_with(20)
    assert first.sha256 != second.sha256 and "return 1" in first.source
    assert pickle.loads(first.content)() == 2


def test_a_tools_annotations_need_none_of_its_globals():
    cell = (
        "from __future__ import annotations\nfrom typing import Literal\ndef go(way: Literal['n', 's']): ..."
    )
    schema = Signature(loaded(run_cell(cell)["go"])).schema("go")
    assert schema["function"]["parameters"]["properties"]["way"]["enum"] == ["n", "s"]


def test_a_cached_function_leaves_behind_what_it_made():
    lock = functools.cache(lambda: threading.Lock())
    lock()
    assert not loaded(lock)().locked()


def test_what_no_worker_could_load_is_refused_on_the_driver():
    with pytest.raises(InputError, match="another version of Python"):
        PickledCode("cpython-27.pickle", "f", b"", "").load()
    with pytest.raises(InputError, match="uses thing, which cannot be sent"):
        PickledCode(PICKLE_FILE, "f", b"c__main__\nthing\n.", "").load()


def test_the_environment_is_read_where_the_function_runs(monkeypatch):
    monkeypatch.setenv("SHOP", "the first")
    function = run_cell("from os import environ\ndef reward(): return environ['SHOP']")["reward"]
    before = pickled(function)
    monkeypatch.setenv("SHOP", "the second")
    assert b"the first" not in before.content and pickled(function).sha256 == before.sha256
    assert pickle.loads(before.content)() == "the second"


def test_padding_with_a_tokenizer_is_no_edit():
    tokenizer = Tokenizer(WordLevel({"a": 0}))
    before = pickled(tokenizer).sha256
    tokenizer.enable_padding()
    assert pickled(tokenizer).sha256 == before
    tokenizer.add_tokens(["b"])
    assert pickled(tokenizer).sha256 != before


def test_an_error_names_the_function_and_its_line():
    function = pickle.loads(pickled(run_cell("def reward():\n    return 1 / 0")["reward"]).content)
    with pytest.raises(ZeroDivisionError) as caught:
        function()
    assert describe(caught.value).endswith("(in reward, line 2)")
