"""IFEval's 25 constraints (arXiv:2311.07911), by its strict rules, and the 29 that open-instruct adds.

Each takes the answer, then its arguments under the names that the data uses.
"""

import json
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import PositiveInt, StringConstraints

from grpo_core.rewards.verifiers.prose import is_in_language, punkt_sentences, sentences, tokens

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
    return compare(len(punkt_sentences(text)), relation, num_sentences)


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
    return compare(sum(token.isupper() for token in tokens(text)), capital_relation, capital_frequency)


def copy(text: str, prompt_to_repeat: str) -> bool:
    return _same(text, prompt_to_repeat)


def copy_span(text: str, prompt_to_repeat: str, n_start: int, n_end: int) -> bool:
    return _same(text, prompt_to_repeat[n_start:n_end])


def copying_multiple(text: str, prompt_to_repeat: str, N: int) -> bool:
    copies = text.split("******")
    return len(copies) == N and all(_same(one, prompt_to_repeat) for one in copies)


def repeat_phrase(text: str, phrase: Phrase, small_n: int) -> bool:
    """The phrase appears `small_n` times, each with exactly one of its inner words changed."""
    words = phrase.split()
    spans = [span.split() for span in re.findall(f"{re.escape(words[0])} .*? {re.escape(words[-1])}", text)]
    return len(spans) == small_n and all(
        len(span) == len(words) and sum(map(str.__ne__, span, words)) == 1 for span in spans
    )


def word_once(text: str, keyword: Phrase) -> bool:
    return hits(text, keyword) == 1


def exclude_word(text: str, keyword: Phrase) -> bool:
    return f" {keyword} " not in text


def no_adjacent_consecutive(text: str) -> bool:
    initials = [ord(word[0]) for word in text.lower().split()]
    return all(second - first != 1 for first, second in pairwise(initials))


def keyword_specific_position(text: str, keyword: Phrase, n: PositiveInt, m: PositiveInt) -> bool:
    return any(tokens(sentence)[m - 1 : m] == [keyword] for sentence in sentences(text)[n - 1 : n])


def start_end(text: str) -> bool:
    found = tokens(text)
    return len(found) >= 2 and _same(found[0], found[-1])


def bigram_wrapping(text: str) -> bool:
    words = text.split()
    pairs = zip(words[::2], words[1::2], strict=False)
    return all(first.startswith("<<") and second.endswith(">>") for first, second in pairs)


def first_word_answer(text: str, first_word: str) -> bool:
    return _same(text.split()[0], first_word)


def first_word_sent(text: str, first_word: str) -> bool:
    return all(first_word_answer(sentence, first_word) for sentence in sentences(text))


def last_word_answer(text: str, last_word: str) -> bool:
    return _same(re.sub(r"\W", "", text.split()[-1]), last_word)


def last_word_sent(text: str, last_word: str) -> bool:
    return all(last_word_answer(sentence, last_word) for sentence in sentences(text))


def lowercase_counting(text: str, N: int) -> bool:
    return len(re.findall(r"\b[a-z]+\b", text)) <= N


def count_unique(text: str) -> bool:
    found = tokens(text)
    return len(found) == len(set(found))


def count_increment_word(text: str, keyword1: Phrase, keyword2: Phrase) -> bool:
    return hits(text, keyword1) == 1 and hits(text, keyword2) == 2


def counting_composition(text: str, n_sent: int, n_words: int) -> bool:
    lengths = [[len(tokens(sentence)) for sentence in sentences(part)] for part in parts(text, "***")]
    return lengths == [[n_words] * n_sent] * 3


def letter_counting(text: str, N: int, relation: Relation) -> bool:
    return compare(len(re.findall(r"[a-zA-Z]", text)), relation, N)


def _same(first: str, second: str) -> bool:
    return first.strip().lower() == second.strip().lower()


CONSTRAINTS: dict[str, Callable[..., bool]] = {
    "change_case:capital_word_frequency": capital_word_frequency,
    "change_case:english_capital": lambda text: text.isupper() and is_in_language(text, "en"),
    "change_case:english_lowercase": lambda text: text.islower() and is_in_language(text, "en"),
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
    "language:response_language": is_in_language,
    "length_constraints:nth_paragraph_first_word": nth_paragraph_first_word,
    "length_constraints:number_paragraphs": number_paragraphs,
    "length_constraints:number_sentences": number_sentences,
    "length_constraints:number_words": number_words,
    "punctuation:no_comma": lambda text: "," not in text,
    "startend:end_checker": end_checker,
    "startend:quotation": lambda text: len(text) > 1 and text[0] == text[-1] == '"',
    # open-instruct's additions
    "copy:copy": copy,
    "copy:copying_multiple": copying_multiple,
    "copy:copying_simple": copy,
    "copy:repeat_phrase": repeat_phrase,
    "count:count_increment_word": count_increment_word,
    "count:count_unique": count_unique,
    "count:counting_composition": counting_composition,
    "count:lowercase_counting": lowercase_counting,
    "detectable_format:bigram_wrapping": bigram_wrapping,
    "detectable_format:sentence_hyphens": lambda text: text.split("-") == sentences(text.replace("-", " ")),
    "detectable_format:square_brackets": lambda text: all(w[0] == "[" and w[-1] == "]" for w in text.split()),
    "first_word:first_word_answer": first_word_answer,
    "first_word:first_word_sent": first_word_sent,
    "keywords:exclude_word_harder": exclude_word,
    "keywords:keyword_specific_position": keyword_specific_position,
    "keywords:no_adjacent_consecutive": no_adjacent_consecutive,
    "keywords:palindrome": lambda text: any(word == word[::-1] for word in text.split()),
    "keywords:start_end": start_end,
    "keywords:word_count_different_numbers": keyword_frequency,
    "keywords:word_once": word_once,
    "last_word:last_word_answer": last_word_answer,
    "last_word:last_word_sent": last_word_sent,
    "letters:letter_counting": letter_counting,
    "letters:letter_counting2": letter_frequency,
    "new:copy_span_idx": copy_span,
    "paragraphs:paragraphs": lambda text: len(parts(text, "***")) == 2,
    "paragraphs:paragraphs2": lambda text: len(parts(text, "\n\n")) == 2,
    "punctuation:punctuation_dot": lambda text: "." not in text,
    "punctuation:punctuation_exclamation": lambda text: "!" not in text,
}
