"""Sentences, tokens and languages, as IFEval finds them. Nothing here downloads data."""

import functools
import re
from typing import Any

_COMPANY = r"(?:Inc|Ltd|Jr|Sr|Co)"
_OPENER = r"(?:Mr|Ms|Dr|Prof|Capt|Cpt|Lt|Wherever|(?:He|She|It|They|Their|Our|We|But|However|That|This)\s)"
# The first alternative that fits decides whether a full stop ends a sentence.
_STOPS = re.compile(
    rf"""
    (?P<before_opener> (?: (?:[A-Z]\.){{2,3}} | (?<!\S){_COMPANY}\. ) (?=\ {_OPENER}) )
    | (?:Mrs?|Ms|St|Dr|Ph\.D)\.                 # a title
    | (?:[A-Za-z]\.){{2,3}}                     # e.g.
    | (?<!\S)(?:{_COMPANY}|[A-Za-z])\.(?!\.)    # a company, or an initial
    | \.(?=com|net|org|io|gov|edu|me)           # a web address
    | (?<=\d)\.(?=\d)
    | (?P<mark> \.+ | [?!] )
    """,
    re.VERBOSE,
)
_ABBREVIATIONS = (
    "mr mrs ms dr prof st jr sr gen gov sen rep col lt inc corp co ltd bros vs ft ave ph.d "
    "a.m p.m u.s u.s.a u.k u.n d.c jan feb aug sep sept oct nov dec"
)


def sentences(text: str) -> list[str]:
    """By IFEval's rules. A mark moves outside the quotation that it closes, so that the two stay together."""
    text = re.sub(r'([.?!])"|(\.)”', lambda quote: quote[0][::-1], text.replace("\n", " "))
    ends = [stop.end() for stop in _STOPS.finditer(text) if stop.lastgroup]
    pieces = [text[start:end].strip() for start, end in zip([0, *ends], [*ends, None], strict=True)]
    return pieces if pieces[-1] else pieces[:-1]


def punkt_sentences(text: str) -> list[str]:
    """By NLTK's Punkt, with a list of abbreviations in place of its trained model, which is a download."""
    return _nltk()[0].tokenize(text)


def tokens(text: str) -> list[str]:
    """NLTK's `word_tokenize`. Punctuation marks are tokens."""
    return [token for sentence in punkt_sentences(text) for token in _nltk()[1].tokenize(sentence)]


def is_in_language(text: str, language: str) -> bool:
    """Text with nothing to tell a language by, such as digits alone, passes."""
    from langdetect import LangDetectException

    detector = _language_profiles().create()
    detector.append(text)
    try:
        return detector.detect() == language
    except LangDetectException:
        return True


def warm_up() -> None:
    _nltk()
    _language_profiles()


@functools.cache
def _nltk() -> tuple[Any, Any]:
    from nltk.tokenize import NLTKWordTokenizer
    from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer

    parameters = PunktParameters()
    parameters.abbrev_types = set(_ABBREVIATIONS.split())
    return PunktSentenceTokenizer(parameters), NLTKWordTokenizer()


@functools.cache
def _language_profiles() -> Any:
    from langdetect import PROFILES_DIRECTORY, DetectorFactory

    profiles = DetectorFactory()
    profiles.load_profile(PROFILES_DIRECTORY)
    profiles.set_seed(0)  # Detection samples n-grams at random.
    return profiles
