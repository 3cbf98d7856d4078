"""Finds what a response gave as its answer, and the answers that a ground truth accepts."""

import json
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass

from grpo_core.common.parsing import parse_literal
from grpo_core.rewards.tags import spans, without_answer_tags

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![A-Za-z]) *(?:(\{)|(-?[\d.]*\d|[^\s$]+(?= ?(?:\$|\\[\])]))))")
_BRACE = re.compile(r"\\.|[{}]")
# `$5 and $6` is money, not maths.
_MATHS = re.compile(
    r"\$\$(.{1,2000}?)\$\$|\\\[(.{1,2000}?)\\\]|\\\((.{1,2000}?)\\\)|(?<!\\)\$((?:\\[^\n]|[^$\n\\])+)\$(?!\d)",
    re.DOTALL,
)
_LABEL = re.compile(
    r"""(?P<hashes>(?<!\#)\#\#\#\#(?!\#))
    | (?P<aside>\b(?: (?:if|whether)\ the\ answer | if\b[^.\n]{0,100}\ answer\ would | wrong\ answer
      | answer\ is\ (?:\w+\ )?(?<!not\ )(?:correct|consistent|reasonable|helpful|verified|confirmed)\b
      | answer\ is\ an?\ [a-z]{3}[a-z\ ]{0,60}\.(?!\d) ))
    | ^[*_\ ]*(?:final\ )?answer[*_]*\ [-\u2013\u2014](?=\ )
    | \banswer(?:\ to\ (?:the|this|your)\ \w+)?[*_\ ]*
      (?: \b(?:is|should\ be|must\ be|would\ be)\b[*_\ ]*:? | [:=\uff1a] | \}\ ?: | $ )""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_STARTS_A_VALUE = re.compile(r"(?!\([a-z]{2})[-+\u2212\d$\\(\[{€£¥₹½-¾]|\.\d|[A-Za-z](?:\W*$| ?[=<>^+)])")
# Neither the article of `A red giant`, nor the numeral of `I and II`.
OPTION_LETTER = r"\b(?!A (?!is|or|and)[a-z]{2}|I(?:,| and| only))[A-J]\b"
_ONLY_BULLET = re.compile(r"[-•>] (?!.*\n\s*[-•>] )")  # or Markdown's mark of a quotation
_HTML_STYLE = re.compile(r"<(b|strong|i|em|u|mark|code|p)>([^<]*)</\1>")
_JSON_ANSWER = re.compile(
    r"""["'](?:final[_ ]?)?answer["']\s*:\s*
    (?: (?P<quote>["'])(?P<text>.{0,2000}?)(?P=quote) | (?P<bare>-?[\d.e]+|\[[^\[\]]*\]) )
    (?=\s*(?:\}|,\s*["']))""",
    re.IGNORECASE | re.VERBOSE,
)
_HEDGES = "or|maybe|perhaps|possibly|either|alternatively"
_JOINER = re.compile(
    rf"(?:[\s$,;.*&()/]|\\[\[\](),;\\ ]|\\(?:q?quad|text)\b|[{{}}]|\b\w(?:_\w)? ?=|(?<=\n)(?:[-•]|\d\.) "
    rf"|\b(?:{_HEDGES}|and|also|else|even|it|is|could|might|be)\b)*+",
    re.IGNORECASE,
)
_SECOND_GUESS = re.compile(
    rf"(?:[\s$,.*(]|\\[\])]|\\text\{{)*+(?:(?:{_HEDGES})\b[ ,]*)+(?:[ $}}]|\\\()*"
    r"(-?\d[\d./]*(?<!\.)(?:\\?%)?|\\frac\S+\})",
    re.IGNORECASE,
)
_EXPLANATION = re.compile(
    rf"(?<![ap]\.m)(?<!\bsq)\.\s+(?!(?i:{_HEDGES})\b)|,? (?:because|since|which|as|so)\b"
    r"|(?<=\d) \(\d+ (?:times |plus |minus |x |[^()]*=)"
    rf"|(?:[,;] | \(| ?— ?)(?!(?:{_HEDGES}|and|but|sqrt|pi|inf\w*)\b)[a-z]{{2,}} "
)
RETRACTION = re.compile(
    r"^[\s$]*(?:is|was) (?:wrong|incorrect)|\bcorrection\W*:|\bactually,(?= it(?:'s| is) \W{0,3}\d)"
    r"|(?<!\bif )\b(?:no, wait|wait, no|oops|my mistake|scratch that|on second thought"
    r"|(?:that|this)(?:'s| is| was| can) ?(?:wrong|incorrect|(?:not|n?'t)(?: be)? (?:right|correct))"
    r"|I (?:made (?:a mistake|an error)|forgot|mis(?:read|counted|calculated)))\b",
    re.IGNORECASE,
)
_DOUBT = re.compile(r"\b(?:wait|hmm+|actually|but|however|re-?check|double-check|not sure)\b|^\W*\?", re.I)
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|ERROR!)")


@dataclass(frozen=True)
class Reply:
    text: str
    """What follows the thinking."""
    is_cut_off: bool = False

    def narrowed(self) -> "Reply":
        """Its last `<answer>` span, which is whole even if the response is not. With none, all of it."""
        if found := spans(self.text, "answer"):
            return Reply(found[-1])
        return Reply(without_answer_tags(self.text.rpartition("<answer>")[2]), self.is_cut_off)


@dataclass(frozen=True)
class Stated:
    text: str
    is_marked: bool = False
    """It was boxed or labelled as the answer. Otherwise it is prose, which may end in one."""
    is_boxed: bool = False


@dataclass(frozen=True)
class _Found:
    start: int
    end: int
    text: str


def stated_answer(reply: Reply) -> Stated:
    """The last thing that is marked as the answer, unless it is taken back. Empty if there is none."""
    reply = reply.narrowed()
    text = _JSON_ANSWER.sub(_as_line, without_html_styles(reply.text))
    reply = Reply(text, reply.is_cut_off)
    box = _last_run(text, _boxes(text))
    marked = _last_labelled(reply, box) or box
    if marked is None:
        return Stated("" if reply.is_cut_off else text)
    after = text[marked.end :]
    if reply.is_cut_off and _DOUBT.search(after):
        return Stated("")
    if marked is box and _is_denied(text, marked):
        return Stated("" if reply.is_cut_off else after)
    if retraction := RETRACTION.search(after):
        return Stated("" if reply.is_cut_off else after[retraction.end() :])
    return Stated(marked.text, is_marked=True, is_boxed=marked is box)


def last_maths(text: str) -> str | None:
    """The last `$...$` or the like, with those that are listed beside it, if no digit comes later."""
    found = [_Found(m.start(), m.end(), m[m.lastindex or 0]) for m in _MATHS.finditer(text)]
    last = _last_run(text, found)
    if not last or re.search(r"\d|\n\s*\w", text[last.end :]) or _is_denied(text, last):
        return None
    return last.text + "%" * bool(re.match(r" ?(?:\\?%|percent|pct)", text[last.end :]))


def unwrapped(text: str) -> str:
    """Without the dollars, bold, quotes and full stop around it."""
    for _ in range(8):
        bare = text.strip().rstrip("✅✓✔\ufe0f").removesuffix(".").strip("`")
        if (maths := _MATHS.fullmatch(bare)) and not _MATHS.search(inside := maths[maths.lastindex or 0]):
            bare = inside if r"\)" not in inside else bare
        bare = re.sub(r'^(?:\*\*|__)|(?:\*\*|__)$|^[*"](.*)[*"]$', r"\1", bare)
        if bare == text:
            break
        text = bare
    return text


def without_html_styles(text: str) -> str:
    """Bold stays, as Markdown, since it can single out the answer."""
    for _ in range(2):  # one may be inside another
        text = _HTML_STYLE.sub(lambda tag: f"**{tag[2]}**" if tag[1] in ("b", "strong") else tag[2], text)
    return text


def closing_brace(text: str, start: int) -> int | None:
    """Where the group whose content begins at `start` is closed."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return brace.start()
    return None


def _as_line(field: re.Match[str]) -> str:
    value = (field["text"] or field["bare"] or "none").replace("\\\\", "\\")
    return f"\nAnswer: {value}\n"


def _is_denied(text: str, value: _Found) -> bool:
    return bool(re.search(r"(?:not|n't)(?: be)? [\s$\\(]*$", text[max(value.start - 20, 0) : value.start]))


def _boxes(text: str) -> list[_Found]:
    """A box that never closes is empty, so that an earlier one does not stand in for it."""
    boxes: list[_Found] = []
    position = 0
    while box := _BOX.search(text, position):
        if not box[1]:
            position, content = box.end(), box[2]
        elif (end := closing_brace(text, box.end())) is None:
            position, content = len(text), ""
        else:
            position, content = end + 1, text[box.end() : end]
            content = inner[-1].text if (inner := _BOX.match(content) and _boxes(content[:2000])) else content
            if boxes and not content.strip():  # It only names the format, as in "I put it in \boxed{}".
                continue
        boxes.append(_Found(box.start(), position, content.strip()))
    return boxes


def _last_run(text: str, found: list[_Found]) -> _Found | None:
    """Values side by side are one list: the roots of an equation, or guesses."""
    if not found:
        return None
    start, end, listed = found[-1].start, found[-1].end, [found[-1].text]
    for earlier in reversed(found[:-1]):
        if not _JOINER.fullmatch(gap := text[earlier.end : start]):
            break
        start = earlier.start
        if earlier.text != listed[0]:
            listed[:0] = [earlier.text, " or " if re.search(r"\bor\b", gap) else ", "]
    if guess := _SECOND_GUESS.match(text, end):
        end, listed = guess.end(), [*listed, " or ", guess[1]]
    return _Found(start, end, "".join(listed))


def _last_labelled(reply: Reply, box: _Found | None) -> _Found | None:
    """What follows the last `Answer:`, `the answer is` or `####` that comes after the box."""
    text = reply.text
    labels = [label for label in _LABEL.finditer(text, box.end if box else 0) if not label["aside"]]
    for label in reversed(labels[-20:]):
        start = len(text) - len(text[label.end() :].lstrip("*_:} \t\r\n"))
        if "\n" in text[label.end() : start] and _ONLY_BULLET.match(text, start):
            start += 2
        display = _MATHS.match(text, start)
        end = text.find("\n", display.end() if display else start)
        line = text[start : end if end >= 0 else None]
        if cut := _EXPLANATION.search(line, display.end() - start if display else 0):
            line = line[: cut.start()]
        elif reply.is_cut_off and end < 0:
            return _Found(start, len(text), "")
        is_value = _STARTS_A_VALUE.match(line) and not (box and re.search(r"\b(?:than|digits?|when)\b", line))
        # A heading such as `#### 2. Add them`, or a label above the working, is not the answer.
        is_working = not is_value or "=" in line or (cut and re.fullmatch(r"\d\d?", line) and end >= 0)
        goes_on = is_working and re.search(r"\d", text[end:] if end >= 0 else "")
        if line.strip() and not goes_on and (is_value or not (box or label["hashes"])):
            return _last_run(text, [_Found(start, start + len(line), line.replace("**", "").strip())])
    return None


def accepted_forms(ground_truth: str, lists_numbers: bool = True) -> list[str]:
    """The items of a list in JSON or Python, or else the text. Without `lists_numbers`, `[0, 1]` is text."""
    forms = _listed(ground_truth.strip(), lists_numbers)
    if forms == []:
        raise ValueError("the list of right answers is empty")
    forms = [form.strip() for form in forms or [ground_truth] if form.strip()]
    if not forms:
        raise ValueError("its ground truth is blank")
    if all(map(_SPREADSHEET_ERROR.fullmatch, forms)):
        raise ValueError(f"its ground truth is the spreadsheet error {forms[0]}")
    return forms


def final_answer(truth: str) -> str:
    """Of a worked solution. Any other text is its own answer."""
    if "####" in truth and r"\boxed" not in truth:
        return unwrapped(truth.rpartition("####")[2].strip().partition("\n")[0])
    return unwrapped(stated_answer(Reply(truth.rpartition("</think>")[2])).text)


def _listed(text: str, lists_numbers: bool) -> list[str] | None:
    if not re.match(r"""\[\s*["'\]]""", text) and not (lists_numbers and text.startswith("[")):
        return None
    with suppress(ValueError, RecursionError):
        return [str(item) for item in json.loads(text, parse_int=str, parse_float=str) if item is not None]
    # NumPy prints an array with no commas, which Python would read as one joined text.
    with warnings.catch_warnings(action="ignore"):
        items = parse_literal(re.sub(r"'\s+'", "', '", text))
    return None if items is None else [str(item) for item in items if item is not None]
