"""The constraints of `ifeval_old`, as in the Tulu 3 data. They resemble IFEval's, but the details differ."""

import re
from collections.abc import Callable
from typing import Literal

from pydantic import PositiveInt

from grpo_core.rewards.verifiers.ifeval_constraints import Letter, Phrase, is_json
from grpo_core.rewards.verifiers.prose import is_in_language

Quantifier = Literal["at least", "at most", "around"]

# Whitespace after a closing mark, but not after the likes of "e.g." or "Dr.".
_SENTENCE_GAP = re.compile(r"(?<=[.?!])(?<!\w\.\w.)(?<![A-Z][a-z]\.)\s")


def keywords(text: str, keyword_list: list[str]) -> bool:
    return all(keyword.lower() in text.lower() for keyword in keyword_list)


def keyword_frequency(text: str, word: str, N: int) -> bool:
    return re.findall(r"\w+", text.lower()).count(word.lower()) == N


def avoids_words(text: str, forbidden_words: list[str]) -> bool:
    return not any(word.lower() in text.lower() for word in forbidden_words)


def letter_frequency(text: str, letter: Letter, N: int) -> bool:
    return text.count(letter) == N


def paragraph_count(text: str, N: int) -> bool:
    paragraphs = text.split("* * *")
    return len(paragraphs) == N and all(map(str.strip, paragraphs))


def word_constraint(text: str, N: int, quantifier: Quantifier) -> bool:
    return _compare(len(text.split()), quantifier, N)


def sentence_constraint(text: str, N: int, quantifier: Quantifier) -> bool:
    return _compare(len(_SENTENCE_GAP.split(text)), quantifier, N, slack=1)


def capital_words(text: str, N: int, quantifier: Quantifier) -> bool:
    return _compare(len(re.findall(r"\b[A-Z]+\b", text)), quantifier, N)


def paragraph_first_word(text: str, N: int, first_word: str, i: PositiveInt) -> bool:
    paragraphs = text.split("\n\n")
    return i <= len(paragraphs) == N and paragraphs[i - 1].strip().startswith(first_word)


def postscript(text: str, postscript_marker: Phrase) -> bool:
    return bool(text.partition(postscript_marker)[2])


def placeholders(text: str, N: int) -> bool:
    return len(re.findall(r"\[.*?\]", text)) >= N


def bullet_points(text: str, N: int) -> bool:
    return sum(line.strip().startswith(("*", "-")) for line in text.split("\n")) == N


def choice(text: str, options: list[str]) -> bool:
    return any(option in text for option in options)


def highlighted_sections(text: str, N: int) -> bool:
    return len(re.findall(r"\*.*?\*", text)) >= N


def sections(text: str, N: int, section_splitter: Phrase) -> bool:
    pieces = text.split(section_splitter)
    return len(pieces) - (pieces[0] == "") == N


def repeat_prompt(text: str, original_prompt: str) -> bool:
    return text.startswith(original_prompt)


def two_responses(text: str) -> bool:
    responses = [response.strip() for response in text.split("******")]
    return len(responses) == len(set(responses)) == 2


def end(text: str, end_phrase: str) -> bool:
    return text.endswith(end_phrase)


def _compare(count: int, quantifier: Quantifier, bound: int, slack: int | None = None) -> bool:
    if quantifier == "around":
        return abs(count - bound) <= (slack or max(round(bound / 10), 1))
    return count >= bound if quantifier == "at least" else count <= bound


CONSTRAINTS: dict[str, Callable[..., bool]] = {
    "validate_choice": choice,
    "validate_end": end,
    "validate_forbidden_words": avoids_words,
    "validate_frequency_capital_words": capital_words,
    "validate_highlighted_sections": highlighted_sections,
    "validate_json_format": is_json,
    "validate_lowercase": lambda text: text == text.lower(),
    "validate_no_commas": lambda text: "," not in text,
    "validate_paragraphs": paragraph_first_word,
    "validate_placeholders": placeholders,
    "validate_quotation": lambda text: text.startswith('"') and text.endswith('"'),
    "validate_repeat_prompt": repeat_prompt,
    "validate_response_language": is_in_language,
    "validate_sections": sections,
    "validate_title": lambda text: re.search(r"<<.*?>>", text) is not None,
    "validate_two_responses": two_responses,
    "validate_uppercase": lambda text: text == text.upper(),
    "validate_word_constraint": word_constraint,
    "verify_bullet_points": bullet_points,
    "verify_keyword_frequency": keyword_frequency,
    "verify_keywords": keywords,
    "verify_letter_frequency": letter_frequency,
    "verify_paragraph_count": paragraph_count,
    "verify_postscript": postscript,
    "verify_sentence_constraint": sentence_constraint,
}
