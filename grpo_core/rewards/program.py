"""Finds the solution among a response's code blocks, which may also show its use, tests or output."""

import ast
import builtins
import re
import textwrap

from grpo_core.common.parsing import parse_python
from grpo_core.sandbox.cases import StdioTest, Tests

# A fence within a line of code, as in a string, closes nothing. The last block may be left open.
_BLOCK = re.compile(
    r"(?P<fence>`{3,8}+|^~{3,8}+)[ \t]*+(?:(?P<language>[\w+#-]*+)[^\n`]*+\n(?<!:\n)(?P<code>.*?)"
    r"(?:^[ \t]*(?P=fence)|(?P=fence)[ \t\r]*$|\Z)|(?:python3?\b)?(?P<inline>.*?)(?P=fence))",
    re.DOTALL | re.MULTILINE,
)
_PYTHON = re.compile(r"(?:i?python|py)[\d.]*|", re.IGNORECASE)
_READS_INPUT = re.compile(r"\binput\(|\bstdin\b|\bopen\(0|\bfileinput\b|\bos\.read\(0")
_FAKES_INPUT = re.compile(r"\bstdin ?= ?(?:io\.)?StringIO|\bsubprocess\b|\bpatch\(")
_PRINTS = re.compile(r"\b(?:print|write|writelines)\(")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MAX_BLOCKS = 50


def extract_program(text: str, tests: Tests) -> str:
    """The last Python block that does what the tests need, or with no block the whole text.

    What it or the tests use and another block defines, such as an import or a helper, is put before it.
    """
    found = list(_BLOCK.finditer(text))[-_MAX_BLOCKS:]
    if not found:
        return text
    python = [block for block in found if _PYTHON.fullmatch(block["language"] or "")]
    blocks = [
        textwrap.dedent(block["code"] or "").strip() or (block["inline"] or "").strip()
        for block in python or found
    ]
    blocks = [block for index, block in enumerate(blocks) if not _is_excerpt(block, blocks[:index])]
    if len(blocks) == 1:
        return blocks[0]
    needed = set[str]().union(*(_unbound(test) for test in tests[:20] if isinstance(test, str)))
    if isinstance(tests[0], StdioTest):
        reading = [block for block in blocks if _READS_INPUT.search(block) and not _FAKES_INPUT.search(block)]
        fitting = [*filter(_PRINTS.search, reading)] or reading or [*filter(_PRINTS.search, blocks)]
    else:
        # By its text, so that a last solution with a syntax error is not passed over for a draft.
        fitting = [block for block in blocks if needed & _top_level_names(block)]
    return _with_helpers((fitting or blocks)[-1], blocks, needed)


def _is_excerpt(block: str, earlier: list[str]) -> bool:
    """A walk through the solution quotes its signature, or its first lines, and stops within a body."""
    quoted = re.sub(r"\s+(?:\.\.\.|pass|# ?\.\.\..*)\Z", "", block)
    return any(re.match(r"\s*\n[ \t]+\S", one.partition(quoted)[2]) for one in earlier if quoted)


def _top_level_names(block: str) -> set[str]:
    found = re.findall(r"(?m)^(?:(?:async )?(?:def|class) +(\w+)|(\w+) ?=(?!=| ?\2\())", block)
    return set(map("".join, found))


def _with_helpers(program: str, blocks: list[str], needed: set[str]) -> str:
    statements = [node for block in blocks if block != program for node in _parse(block).body]
    if "__future__" in program or not _parse(program).body:
        return program
    chosen: list[ast.stmt] = []
    missing = (needed | _unbound(program)) - (known := _bound(_parse(program)))
    while missing := missing - known - set(dir(builtins)):
        known.add(name := missing.pop())
        if node := next((node for node in reversed(statements) if name in _offered(node)), None):
            chosen.append(node)
            missing |= _unbound(ast.unparse(node))
    return "\n".join([*(ast.unparse(node) for node in statements if node in chosen), program])


def _offered(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    return _bound(statement) if isinstance(statement, ast.Import | ast.ImportFrom | ast.Assign) else set()


def _unbound(code: str) -> set[str]:
    """The names that it uses and leaves to the program, which `from solution import f` does too."""
    tree = _parse(textwrap.dedent(code))
    nodes = list(ast.walk(tree))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "solution"]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    return (used - _bound(tree)) | {alias.name for node in imports for alias in node.names}


def _bound(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                names.add(name)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.alias(name=name, asname=other):
                names.add(other or name.partition(".")[0])
    return names


def _parse(code: str) -> ast.Module:
    """Empty if it is not Python."""
    return parse_python(code) or ast.Module([], [])
