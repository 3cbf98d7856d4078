"""Numbers as people and models write them, read exactly."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

CURRENCY = r"(?:\\?\$|[€£¥₹])"
_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+(?!/))(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
# Longer runs of digits are left unread: Python refuses to convert them.
NUMBER = re.compile(
    rf"""(?<![\d.])(?![\d,. ]{{2000}})
    (?P<sign>(?<![\w)}}])(?:[-+]|negative\ |(?<=is\ )minus\ )|) {CURRENCY}? (?P<inner_sign>(?<=[$€£¥₹])-)?
    (?: (?P<whole>\d+)?\ ?\\frac\{{(?P<top>-?\d+)\}}\{{(?P<bottom>\d+)\}}
      | (?:(?P<whole_>\d+)\ (?:and\ )?)? (?P<top_>\d+)\ ?/\ ?(?P<bottom_>\d+)(?![.,]?\d)
      | (?P<decimal>{_DECIMAL.replace(" ", "[ ]")})
        (?:[eE](?P<power>[-+]?\d{{1,3}})(?!\d)
          |\ ?\\(?:times|cdot)\ ?10\^\{{?(?P<power_>[-+]?\d{{1,3}})(?!\d)\}}?)?
    )
    (?P<scale>\ ?(?i:{"|".join(_SCALES)})\b)?
    (?P<percent>\ ?(?:\\?%|(?i:per\ ?cent|percentage|pct)\b))?""",
    re.VERBOSE,
)
_DASHES = dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{FIGURE DASH}", "-")
_SIGNS = {"\N{MULTIPLICATION SIGN}": r"\times ", "\N{FRACTION SLASH}": "/"}
_SYMBOLS = str.maketrans(_DASHES | _SIGNS | {"\N{MASCULINE ORDINAL INDICATOR}": "°"})
_STYLE = re.compile(r"\\!|\\(?:text)?color ?\{\w+\}|\\(?:[lL]arge|LARGE|[hH]uge|bf|rm)(?![A-Za-z])")
_ROUNDED_DIGITS, _FLOAT_DIGITS = 6, 15


@dataclass(frozen=True)
class Number:
    value: Fraction
    """Before any percent sign."""
    is_percent: bool = False
    last_place: Fraction | None = None
    """What the last digit is worth, in a decimal long enough to stand for a value that has no end."""

    def matches(self, other: "Number") -> bool:
        """`12%` is `12` and `0.12`, since a question may ask for either."""
        if self.is_percent == other.is_percent:
            return _close(self, other)
        percent, plain = (self, other) if self.is_percent else (other, self)
        share = Number(percent.value / 100, last_place=percent.last_place and percent.last_place / 100)
        return _close(percent, plain) or _close(share, plain)


def plain_spelling(text: str) -> str:
    """Without what only changes how a number looks: Unicode forms, spacing, colour, and braces left out."""
    if not text.isascii():
        text = re.sub("[⁰¹²³⁴-⁹⁻]+", lambda run: f"^{{{run[0]}}}", text.translate(_SYMBOLS))
        text = re.sub("(?<=\\d)(?=[¼-¾⅐-⅞])", " ", text)
        text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    text = re.sub(r"(?<=\d)(?: ?\{ ?, ?\}|,\\! ?|\\,)(?=\d{3}(?!\d))", ",", text)
    text = re.sub(r"(?<!\\)\\(?:[,;: ]|q?quad\b)|~", " ", _STYLE.sub("", text))
    text = re.sub(r"\\[dtc]?frac ?(?:(\d)|\{(-?\d+)\}) ?(?:(\d)|\{(\d+)\})", r"\\frac{\1\2}{\3\4}", text)
    return re.sub(r"[ \t]+", " ", text)


def leading_number(text: str) -> tuple[Number, str] | None:
    """The number that a text in plain spelling starts with, and what follows it."""
    text = re.sub(rf"^([-+]?) ?({CURRENCY}?) ?", r"\1\2", text)
    if (match := NUMBER.match(text)) and (number := read_number(match)):
        return number, text[match.end() :]
    return None


def read_number(match: re.Match[str]) -> Number | None:
    """None for a division by zero."""
    scale, last_place = Fraction(_SCALES.get((match["scale"] or "").strip().lower(), 1)), None
    if match["decimal"]:
        decimal = Decimal(re.sub("[, ]", "", match["decimal"]))
        scale *= Fraction(10) ** int(match["power"] or match["power_"] or 0)
        value, (_, digits, exponent) = Fraction(decimal), decimal.as_tuple()
        if int(exponent) < 0 and max(len(digits), -int(exponent) * (value >= 0.01)) >= _ROUNDED_DIGITS:
            last_place = scale * Fraction(10) ** int(exponent)
    elif bottom := int(match["bottom"] or match["bottom_"]):
        whole, top = int(match["whole"] or match["whole_"] or 0), int(match["top"] or match["top_"])
        value = whole + Fraction(top, bottom)
    else:
        return None
    sign = -1 if match["sign"] not in ("", "+") or match["inner_sign"] else 1
    return Number(sign * value * scale, bool(match["percent"]), last_place)


def _close(first: Number, second: Number) -> bool:
    gap = abs(first.value - second.value)
    for rounded, exact in ((first, second), (second, first)):
        if not gap or not rounded.last_place:
            continue
        has_no_end = 10**200 % exact.value.denominator != 0
        # Such as a spreadsheet's 0.30000000000000004.
        is_float = abs(rounded.value) >= rounded.last_place * 10**_FLOAT_DIGITS
        if (has_no_end and gap <= rounded.last_place / 2) or (is_float and gap <= abs(exact.value) / 10**15):
            return True
    return not gap
