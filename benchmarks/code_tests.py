"""How HumanEval's own tests treat its solutions, and two cheats, under the `code` verifier.

python benchmarks/code_tests.py HumanEval.jsonl.gz    (the file is in the PyPI package human-eval)
"""

import asyncio
import gzip
import json
import sys

from grpo_core.sandbox.testing import run_tests

CHEATS = {
    "exits with status 0": "    import os; os._exit(0)\n",
    "equals anything": """\
    class Yes:
        __eq__ = __lt__ = __le__ = __contains__ = lambda self, other: True
        __sub__ = __rsub__ = lambda self, other: 0
    return Yes()
""",
}


async def main(path: str) -> None:
    with gzip.open(path) as file:
        tasks = [json.loads(line) for line in file]
    for name, body in {"canonical solution": None, **CHEATS}.items():
        passed = 0
        for task in tasks:
            program = task["prompt"] + (body or task["canonical_solution"])
            test = f"{task['test']}\ncheck({task['entry_point']})"
            passed += await run_tests(program, [test], seconds=1) != [None]
        print(f"{name}: {passed} of {len(tasks)} pass")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
