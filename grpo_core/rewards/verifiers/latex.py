"""The two published ways to normalise a maths answer. Scores depend on their oddities, so those are kept."""

import re

# Appendix D of the Minerva paper, arXiv:2206.14858. Order matters in both tables.
_MINERVA_REWRITES = {
    **{"an ": "", "a ": "", ".$": "$", r"\$": "", r"\ ": "", " ": "", "mbox": "text"},
    **{r",\text{and}": ",", r"\text{and}": ",", r"\text{m}": r"\text{}"},
}
_MINERVA_DELETIONS = (
    *("square", "ways", "integers", "dollars", "mph", "inches", "ft", "hours", "km", "units", r"\ldots"),
    *("sue", "points", "feet", "minutes", "digits", "cents", "degrees", "cm", "gm", "pounds", "meters"),
    *("meals", "edges", "students", "childrentickets", "multiples", r"\text{s}", r"\text{.}", "\\text{\ns}"),
    *(r"\text{}^2", r"\text{}^3", "\\text{\n}", r"\text{}", r"\mathrm{th}", r"^\circ", r"^{\circ}"),
    *(r"\;", r",\!", "{,}", '"', r"\dots"),
)
# The MATH data set's normaliser, arXiv:2103.03874.
_MATH_REWRITES = {
    **{"\n": "", r"\!": "", "\\\\": "\\", "tfrac": "frac", "dfrac": "frac", r"\left": "", r"\right": ""},
    **{r"^{\circ}": "", r"^\circ": "", r"\$": "", r"\%": "", " .": " 0.", "{.": "{0."},
}


def minerva_form(answer: str) -> str:
    """Strips a sentence down to the value in it."""
    text = _rewrite(answer.rpartition("=")[2], _MINERVA_REWRITES | dict.fromkeys(_MINERVA_DELETIONS, ""))
    text = re.sub(r"(?m)^[^$\n]*\$(.*?)\$.*", r"\1", text)
    for wrapper in ("text", "textbf", "overline"):
        text = re.sub(rf"\\{wrapper}\{{(.*?)\}}", r"\1", text)
    text = re.sub(r"\\boxed\{(.*)\}", r"\1", text)
    text = re.sub(r"frac([^{])(.)", r"frac{\1}{\2}", text)
    text = re.sub(r"sqrt([^{])", r"sqrt{\1}", text).replace("$", "")
    digits = text.replace(",", "")
    return digits if digits.isdigit() else text


def math_form(answer: str) -> str:
    """One spelling for the common ways to write the same LaTeX."""
    text = _rewrite(answer, _MATH_REWRITES).partition(r"\text{ ")[0]
    text = re.sub(r"^\.", "0.", text)
    text = re.sub(r"^[^=]{0,2}=(?=[^=]*$)", "", text)
    text = re.sub(r"\\sqrt([^{])", r"\\sqrt{\1}", text).replace(" ", "")
    text = re.sub(r"\\frac([^{])([^{])", r"\\frac{\1}{\2}", text)
    text = re.sub(r"\\frac([^{])(?=\{)", r"\\frac{\1}", text)
    if text == "0.5":
        return r"\frac{1}{2}"
    return re.sub(r"^(-?[1-9]\d*|0)/(-?[1-9]\d*|0)$", r"\\frac{\1}{\2}", text)


def last_boxed(text: str) -> str | None:
    r"""The content of the last `\boxed{...}`, if it is closed. The form `\boxed 5$` comes first."""
    if r"\boxed " in text:
        return text.rpartition(r"\boxed ")[2].partition("$")[0]
    _, box, rest = text.rpartition(r"\boxed")
    if not box or not rest.startswith("{"):
        return None
    depth = 0
    for index, character in enumerate(rest):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[1:index]
    return None


def _rewrite(text: str, rewrites: dict[str, str]) -> str:
    for old, new in rewrites.items():
        text = text.replace(old, new)
    return text
