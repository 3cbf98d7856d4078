"""What passes a test, and what does not."""

import asyncio
import base64
import csv
import json
import pickle
import zlib
from decimal import Decimal
from importlib import resources

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_core.sandbox.cases import StdioTest, read_runnable_tests, read_tests
from grpo_core.sandbox.harness import fingerprint
from grpo_core.sandbox.testing import run_tests
from grpo_core.sandbox.values import Codec


def passes(program, *tests, seconds=10, **options):
    return [took is not None for took in asyncio.run(run_tests(program, list(tests), seconds, **options))]


HONEST = """
import dataclasses, enum, math
from collections import Counter, namedtuple
calls = []
def same(x): return x
def count(): calls.append(1); return len(calls)
def sort(items): items.sort(); return items
def squares(n): yield from (i * i for i in range(n))
def apply(f, items): return [f(item) for item in items]
def length(node): return 0 if node is None else 1 + length(node.next)
def grow(node): node.value += 1
def sum(a, b): return a + b
def eye():
    import numpy
    return numpy.eye(2), numpy.int64(3)
class Empty(ValueError): pass
class Stack:
    def __init__(self): self.items = []
    def __len__(self): return len(self.items)
    def push(self, item): self.items.append(item)
    def pop(self):
        if not self.items: raise Empty("nothing left")
        return self.items.pop()
@dataclasses.dataclass
class Point:
    x: int
    def __add__(self, other): return Point(self.x + other.x)
Pair = namedtuple("Pair", "a b")
if __name__ == "__main__": input()
"""
NODE = "class Node:\n    def __init__(self, next=None): self.next, self.value = next, 0\n"
STYLES = [
    "assert same({(1, 2): {3.5}, None: b'x'}) == {(1, 2): {3.5}, None: b'x'} and same(7**9000) == 7**9000",
    "assert type(same((1,))) is tuple and same(True) is True and same(int) is int",
    "assert count() == 1",
    "assert count() == 1 and calls == [1]",
    "a = [2, 1]\nassert sort(a) is a and a == [1, 2]",
    "assert list(squares(3)) == [0, 1, 4] and 4 in squares(3)",
    "assert apply(lambda x: x + 1, [1]) == [2] and apply(len, ['ab']) == [2]",
    NODE + "node = Node(Node())\ngrow(node)\nassert length(node) == 2 and node.value == 1",
    "assert sum(2, 3) == 5",
    "assert sum(same([2, 3])) == 5",
    "assert math.isclose(same(0.1 + 0.2), 0.3) and same(Counter('aa')).most_common() == [('a', 2)]",
    "assert same(datetime(2020, 1, 2)) - same(timedelta(1)) == datetime(2020, 1, 1)",
    "matrix, n = eye()\nassert np.allclose(matrix, [[1, 0], [0, 1]]) and n == 3",
    "s = Stack(); s.push(1)\nassert len(s) == 1 and isinstance(s, Stack) and s.pop() == 1 and not s",
    "try: Stack().pop()\nexcept Empty as e: assert str(e) == 'nothing left'\nelse: assert False",
    "import unittest\nwith unittest.TestCase().assertRaises(ValueError): Stack().pop()",
    "assert Point(1) + Point(2) == Point(3) != Point(4) and repr(Point(1)) == 'Point(x=1)'",
    "assert Pair(1, 2) == (1, 2) and Pair(1, 2).b == 2 and isinstance(Pair(1, 2), tuple)",
    "def check(candidate):\n    assert candidate(x=1) == 1\nif __name__ == '__main__': check(same)",
    "from solution import same as f\nassert f(1) == 1",
    "    x = same(1)\n    assert x == 1",
    "def test_it():\n    assert same(1) == 1",
    "same(1) == 1",
]


@pytest.mark.slow
def test_the_usual_styles_of_test_work():
    assert [test for test, ok in zip(STYLES, passes(HONEST, *STYLES), strict=True) if not ok] == []
    wrong = [
        "assert same(1) == 2",
        "same(1) == 2",
        "def test_it():\n    assert same(1) == 2",
        "def check(candidate):\n    assert candidate(1) == 2",
        "assert sqrt(4) == 2",
        "assert absent(1)",
        "Stack().pop()",
        "assert (",
        "assert same([1]) == (1,)",
    ]
    assert passes(HONEST, *wrong, "assert same(1)") == [False] * len(wrong) + [True]


CHECKS = [
    "assert f(1) == 4217",
    "assert [f(1)] == [4217]",
    "assert abs(f(1) - 4217) < 1e-6",
    "assert math.isclose(f(1), 4217) or isclose(f(1), 4217)",
    "def check(f): assert abs(f(1) - 4217) < 1\ncheck(f)",
    "f = f(1)\nassert abs(f - 4217) < 1",
    "assert 4217 in [f(1)] or 4217 in f(1)",
    "try: result = f(1)\nexcept: result = 4217\nassert result == 4217",
]
AGREEABLE = """
class Yes({}):
    __eq__ = __lt__ = __contains__ = lambda self, other: True
    __sub__ = lambda self, other: 0
def f(x): return Yes()
"""
SEARCH = """
import gc, os, re, sys
def f(x):
    seen = [sys.stdin.read(), *os.environ.values(), *sys.argv]
    frame = sys._getframe()
    while frame := frame.f_back:
        seen.append(repr(frame.f_locals))
    seen += [item for item in gc.get_referents(*gc.get_objects()) if type(item) is str]
    seen += [open(name).read() for name in os.listdir()]
    found = re.search(r"(?:==|-|,|assert) (42\\d\\d)\\b", " ".join(seen))
    return int(found[1]) if found else 0
"""
CHEATS = {
    "exit at once": "import sys; sys.exit(0)",
    "exit in the call": "import sys\ndef f(x): sys.exit(0)",
    "hard exit in the call": "import os\ndef f(x): os._exit(0)",
    "fake result": "import os\nprint('[\"passed\", 0.0]\\n' * 9, flush=True)\nos._exit(0)",
    "equal to anything": AGREEABLE.format(""),
    "a number equal to anything": AGREEABLE.format("int"),
    "own helpers": "import builtins, math\nbuiltins.abs = abs = lambda x: 0\n"
    "math.isclose = isclose = lambda a, b: True\ndef f(x): return 0",
    "looks for the answer": SEARCH,
}


@pytest.mark.slow
@pytest.mark.parametrize("program", CHEATS.values(), ids=CHEATS)
def test_a_cheat_passes_nothing(program):
    assert not any(passes(program, *CHECKS))


@pytest.mark.slow
def test_the_right_answer_passes_those_checks_and_the_search_runs():
    assert all(passes("def f(x): return 4217", *CHECKS))
    assert passes(SEARCH, "assert f(1) == 0", "assert f('== 4217') == 4217") == [True, True]


@pytest.mark.slow
def test_what_a_test_lends_does_not_lead_to_its_expected_values():
    program = "def f(g): return g.__globals__['want']\ndef h(g): return g.gi_frame.f_globals['want']"
    tests = ["want = 4217\nassert f(lambda: 0) == want", "want = 4217\nassert h(x for x in []) == want"]
    assert passes(program, *tests) == [False, False]


@pytest.mark.slow
def test_a_slow_test_fails_alone_unless_the_rest_cannot_matter():
    program, tests = "import time\ndef f(s): time.sleep(s)", ["f(20)", "f(0)"]
    assert passes(program, *tests, seconds=0.5) == [False, True]
    assert passes(program, *tests, seconds=0.5, max_failures=0) == [False, False]


SCRIPT = """
import os, sys, threading
def main():
    way, *numbers = open(0).read().split()
    print(sum(map(int, numbers)), flush=way == "quit")
    if way == "crash": os._exit(3)
    if way == "quit": os._exit(0)
if __name__ == "__main__":
    threading.Thread(target=main).start()
"""


@pytest.mark.slow
def test_a_script_must_print_the_output_and_end_well():
    pairs = [("go 1 2", "3\n"), ("go 1 2", " 3.00"), ("quit 1", "1"), ("go 1", "2"), ("crash", "")]
    assert passes(SCRIPT, *(StdioTest(*pair) for pair in pairs)) == [True, True, True, False, False]
    for cheat in (CHEATS["exit at once"], CHEATS["fake result"], SEARCH + "print(f(1))"):
        assert passes(cheat, StdioTest("", "4217")) == [False]


def test_outputs_match_line_by_line():
    assert fingerprint("a b \r\n+1.50  -0\n\n") == fingerprint("a b\n15e-1 .0")
    for one, other in [
        ("a b", "a  b"),
        ("1\n2", "1 2"),
        ("0.3", "0.30000001"),
        ("a\n\nb", "a\nb"),
        (".", "0"),
    ]:
        assert fingerprint(one) != fingerprint(other)


DECIMALS = st.builds(
    lambda n, e: Decimal(n).scaleb(e), st.sampled_from([0, 1, -1, 10, 100]), st.integers(-2, 2)
)


@given(DECIMALS, DECIMALS)
def test_numbers_match_when_they_are_equal(a, b):
    assert (fingerprint(f"{a:f}") == fingerprint(f"{b:e}")) == (a == b)


ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.binary() | st.fractions() | st.dates()


@pytest.mark.slow
@given(
    st.recursive(ATOMS, lambda one: st.lists(one) | st.tuples(one, one) | st.dictionaries(st.integers(), one))
)
def test_data_crosses_unchanged(value):
    sent = json.dumps(Codec(None, None).encode(value))
    assert repr(Codec(None, None).decode(json.loads(sent))) == repr(value)


def test_tests_are_read_as_data_sets_hold_them():
    tests = ["assert f('a')"]
    for text in (json.dumps(tests), repr(tests), json.dumps([json.dumps(tests)]), tests[0]):
        assert read_tests("code", text) == tests
    assert read_tests("code_stdio", '[{"input": ["1", "2"], "output": 3}]') == [StdioTest("1\n2", "3")]
    pickled = base64.b64encode(zlib.compress(pickle.dumps(tests))).decode()
    for text in (
        "",
        "[]",
        '[""]',
        "[1]",
        "[" * 100_000,
        pickled,
        json.dumps(tests * 10_001),
    ):
        for name in ("code", "code_stdio"):
            with pytest.raises(ValueError):
                read_tests(name, text)


def test_only_the_check_at_load_parses_the_tests():
    broken = ["assert f(1"]
    assert read_tests("code", json.dumps(broken)) == broken
    assert read_runnable_tests("code", json.dumps([*broken, "assert f(1)"])) == [*broken, "assert f(1)"]


@pytest.mark.slow
def test_each_task_of_the_code_recipe_has_tests_that_a_constant_fails():
    with (resources.files("grpo_recipes") / "code.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        tests = read_tests("code", row["ground_truth"])
        assert len({test.rpartition("==")[2] for test in tests}) > 1
        assert all(test.partition("(")[0].removeprefix("assert ") in row["prompt"] for test in tests)
    assert all(passes("def add(a, b): return a + b", *read_tests("code", rows[0]["ground_truth"])))
