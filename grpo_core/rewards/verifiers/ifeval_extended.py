"""The 29 constraints that open-instruct adds to IFEval's, in the same form as those of ifeval_google.py."""

import re
from collections.abc import Callable
from itertools import pairwise

from pydantic import PositiveInt

from grpo_core.rewards.verifiers.ifeval_google import (
    Phrase,
    Relation,
    compare,
    hits,
    keyword_frequency,
    letter_frequency,
    parts,
)
from grpo_core.rewards.verifiers.prose import sentences, tokens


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
