"""The 25 constraints of IFEval (arXiv:2311.07911), by its strict rules.

Each takes the answer, then its arguments under the names that the data uses.
"""

import json
import re
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import PositiveInt, StringConstraints

from grpo_core.rewards.verifiers import prose

Relation = Literal["less than", "at least"]
Letter = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1)]
Phrase = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def compare(count: int, relation: Relation, bound: int) -> bool:
    return count < bound if relation == "less than" else count >= bound


def hits(text: str, keyword: str, edge: str = "") -> int:
    """Matches in any case, inside words too. A keyword is a regular expression, if it is a valid one."""
    try:
        return len(re.findall(edge + keyword + edge, text, re.IGNORECASE))
    except re.error:
        return len(re.findall(edge + re.escape(keyword) + edge, text, re.IGNORECASE))


def parts(text: str, divider: str) -> list[str]:
    """Blank parts at the ends are dropped. One in the middle spoils the whole, which then has none."""
    pieces = [piece.strip() for piece in text.split(divider)]
    return [piece for piece in pieces if piece] if all(pieces[1:-1]) else []


def existence(text: str, keywords: list[str]) -> bool:
    return all(hits(text, keyword) for keyword in keywords)


def keyword_frequency(text: str, keyword: Phrase, frequency: int, relation: Relation) -> bool:
    return compare(hits(text, keyword), relation, frequency)


def avoids_words(text: str, forbidden_words: list[str]) -> bool:
    return not any(hits(text, word, edge=r"\b") for word in forbidden_words)


def letter_frequency(text: str, letter: Letter, let_frequency: int, let_relation: Relation) -> bool:
    """Counts whatever character is given, where IFEval swaps one outside a-z for a random letter."""
    return compare(text.lower().count(letter.lower()), let_relation, let_frequency)


def number_sentences(text: str, num_sentences: int, relation: Relation) -> bool:
    return compare(len(prose.punkt_sentences(text)), relation, num_sentences)


def number_paragraphs(text: str, num_paragraphs: PositiveInt) -> bool:
    return len(parts(text, "***")) == num_paragraphs


def number_words(text: str, num_words: int, relation: Relation) -> bool:
    return compare(len(re.findall(r"\w+", text)), relation, num_words)


def nth_paragraph_first_word(
    text: str, num_paragraphs: int, nth_paragraph: PositiveInt, first_word: str
) -> bool:
    paragraphs = [paragraph.split() for paragraph in text.split("\n\n")]
    if not nth_paragraph <= sum(map(bool, paragraphs)) == num_paragraphs:
        return False
    words = paragraphs[nth_paragraph - 1] or [""]
    return re.split(r"[.,?!'\"]", words[0].lstrip("'").lstrip('"'))[0].lower() == first_word.lower()


def number_placeholders(text: str, num_placeholders: int) -> bool:
    return len(re.findall(r"\[.*?\]", text)) >= num_placeholders


def postscript(text: str, postscript_marker: Phrase) -> bool:
    spaced = {"P.S.": r"p\.\s?s\.", "P.P.S": r"p\.\s?p\.\s?s"}
    return hits(text, spaced.get(postscript_marker, postscript_marker)) > 0


def number_bullet_lists(text: str, num_bullets: int) -> bool:
    bullets = [re.findall(bullet, text, re.MULTILINE) for bullet in (r"^\s*\*[^*].*$", r"^\s*-.*$")]
    return sum(map(len, bullets)) == num_bullets


def constrained_response(text: str) -> bool:
    return any(f"My answer is {choice}." in text for choice in ("yes", "no", "maybe"))


def number_highlighted_sections(text: str, num_highlights: int) -> bool:
    spans = re.findall(r"\*([^\n*]*)\*", text) + re.findall(r"\*\*([^\n*]*)\*\*", text)
    return sum(bool(span.strip()) for span in spans) >= num_highlights


def multiple_sections(text: str, section_spliter: Phrase, num_sections: int) -> bool:
    return len(re.findall(rf"{re.escape(section_spliter)}\s?\d+", text)) >= num_sections


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def json_format(text: str) -> bool:
    return is_json(re.sub(r"^```(?:json|Json|JSON)?", "", text).removesuffix("```").strip())


def title(text: str) -> bool:
    return any(found.lstrip("<").rstrip(">").strip() for found in re.findall(r"<<[^\n]+>>", text))


def two_responses(text: str) -> bool:
    responses = parts(text, "******")
    return len(responses) == len(set(responses)) == 2


def repeat_prompt(text: str, prompt_to_repeat: Phrase) -> bool:
    return text.lower().startswith(prompt_to_repeat.lower())


def end_checker(text: str, end_phrase: Phrase) -> bool:
    return text.strip('"').lower().endswith(end_phrase.lower())


def capital_word_frequency(text: str, capital_frequency: int, capital_relation: Relation) -> bool:
    return compare(sum(token.isupper() for token in prose.tokens(text)), capital_relation, capital_frequency)


CONSTRAINTS: dict[str, Callable[..., bool]] = {
    "change_case:capital_word_frequency": capital_word_frequency,
    "change_case:english_capital": lambda text: text.isupper() and prose.is_in_language(text, "en"),
    "change_case:english_lowercase": lambda text: text.islower() and prose.is_in_language(text, "en"),
    "combination:repeat_prompt": repeat_prompt,
    "combination:two_responses": two_responses,
    "detectable_content:number_placeholders": number_placeholders,
    "detectable_content:postscript": postscript,
    "detectable_format:constrained_response": constrained_response,
    "detectable_format:json_format": json_format,
    "detectable_format:multiple_sections": multiple_sections,
    "detectable_format:number_bullet_lists": number_bullet_lists,
    "detectable_format:number_highlighted_sections": number_highlighted_sections,
    "detectable_format:title": title,
    "keywords:existence": existence,
    "keywords:forbidden_words": avoids_words,
    "keywords:frequency": keyword_frequency,
    "keywords:letter_frequency": letter_frequency,
    "language:response_language": prose.is_in_language,
    "length_constraints:nth_paragraph_first_word": nth_paragraph_first_word,
    "length_constraints:number_paragraphs": number_paragraphs,
    "length_constraints:number_sentences": number_sentences,
    "length_constraints:number_words": number_words,
    "punctuation:no_comma": lambda text: "," not in text,
    "startend:end_checker": end_checker,
    "startend:quotation": lambda text: len(text) > 1 and text[0] == text[-1] == '"',
}
