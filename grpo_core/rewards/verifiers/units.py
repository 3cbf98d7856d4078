"""The unit after a value. It may be left out, but not changed, and may not hide a second answer."""

import re
from dataclasses import dataclass

_SPELLINGS = (
    "mm millimeter millimetre; cm centimeter centimetre; m meter metre; km kilometer kilometre; "
    "in inch inches; ft foot feet; yd yard; mi mile; mg milligram; g gram; kg kilogram; lb pound; oz ounce; "
    "ml milliliter millilitre; l liter litre; gal gallon; s sec second; min minute; h hr hour; day; week; "
    "month; yr year; dollar usd; cent; euro eur; deg degree; rad radian; am; pm; mph; kph; unit"
)
_MEASURES = {word: words.split()[0] for words in _SPELLINGS.split(";") for word in words.split()}
_ALIASES = {"mph": ("mi", "h"), "kph": ("km", "h"), "unit": ()}
_POWERS = {"square": 2, "sq": 2, "squared": 2, "cubic": 3, "cu": 3, "cubed": 3}
_OPPOSITES = "north south east west left right up down increase decrease profit loss bc ad clockwise"
# These change the value, or make the answer a guess.
QUALIFIERS = re.compile(
    r"\b(?:or|and|not|maybe|perhaps|possibly|least|most|than|plus|minus|over|factorial|pi|sqrt|root|log|sin|cos"
    r"|tan|mod|half|halves|third|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)th|tens|dozen"
    r"|hundred|thousand|[mb]illion|trillion|percent|pct|percentage|wrong|incorrect)s?\b",
    re.IGNORECASE,
)
_TEXT = (
    r"\\(?:text(?:rm|normal|bf|it)?|mbox|mathrm|operatorname) ?\{(?P<text>[A-Za-z ./'-]*(?:\^\{?[23]\}?)?)\}"
)
_LAST_WORD = re.compile(
    rf"(?:{_TEXT}|(?P<degree>\^ ?\{{? ?\\circ ?\}}?|°|\\degree) ?[CF]?"
    r"|(?<![\\A-Za-z])(?P<bare>[A-Za-z][A-Za-z./]*))"
    r"(?:\^\{?(?P<power>-?[123])\}?)? ?/?$"
)


@dataclass(frozen=True)
class Unit:
    words: tuple[str, ...] = ()
    power: int = 1

    def allows(self, other: "Unit") -> bool:
        """Nouns such as `apples` are not compared, as there are many ways to name a thing."""
        if not self.words or not other.words:
            return True
        pairs = zip(self._meaning(), other._meaning(), strict=True)
        mean_the_same = all(not mine or not theirs or mine == theirs for mine, theirs in pairs)
        return self.power == other.power and mean_the_same

    def _meaning(self) -> tuple[list[str], list[str]]:
        known = [measure for word in self.words if (measure := _measure(word))]
        measures = [part for measure in known for part in _ALIASES.get(measure, (measure,))]
        return measures, [word for word in self.words if word in _OPPOSITES.split()]


def split_unit(text: str) -> tuple[str, Unit]:
    """A value with no unit comes back whole."""
    value, words, power = text, list[str](), 1
    while (last := _LAST_WORD.search(value, max(len(value) - 80, 1))) and len(words) < 12:
        before, written = value[: last.start()], last["text"] or last["bare"] or ""
        if QUALIFIERS.search(written) or written.strip() in ("i", "e"):
            break
        if last["bare"] and not _is_a_word(written, is_apart=before.endswith(" ")):
            break
        if raised := last["power"] or "".join(re.findall(r"\d", written)):
            power = max(int(raised), power)
        words[:0] = ["deg"] if last["degree"] else re.findall("[a-z]+", written.lower().replace(".", ""))
        value = before.rstrip()
    # `x + area` has no unit, and nor has `\text{no} \text{ solution}`.
    is_value = re.search(r"\d|\\pi", value) and re.search(r"[\w)}\]%]$", value)
    if set(words) <= {"squared", "cubed"} or not is_value:
        return text, Unit()
    return value, Unit(tuple(words), max(power, *(_POWERS.get(word, 1) for word in words)))


def _measure(word: str) -> str | None:
    return _MEASURES.get(word) or (_MEASURES.get(word.removesuffix("s")) if len(word) > 2 else None)


def _is_a_word(written: str, is_apart: bool) -> bool:
    """Outside `\\text`, letters may as well be variables: `2m`, `2 x` and `2 abc` have no unit."""
    word = written.replace(".", "").split("/")[0]
    if _measure(word.lower()) or word in _POWERS or word in ("st", "nd", "rd", "th", "of"):
        return len(written) > 1 or is_apart
    return is_apart and bool(re.fullmatch(r"[A-Z]?[a-z]{4,}|[a-z][aeiou][a-z]", word))
