"""Word and character errors of a recognizer's hypotheses."""

import unicodedata
from collections.abc import Iterable

import regex

from hf_gpt1_lstm.tokenization.encoding import UNSPACED

MIN_UNSPACED_FRACTION = 0.3

_UNSPACED_CHARACTER = regex.compile(f"[{UNSPACED}]")
# Punctuation, unless it is an apostrophe or is inside a word, as in "well-known" and "3.5".
_PUNCTUATION = regex.compile(rf"(?!')(?:(?<![^\W{UNSPACED}])\p{{P}}|\p{{P}}(?![^\W{UNSPACED}]))")
_WORD = regex.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")


def is_unspaced(texts: Iterable[str]) -> bool:
    """Whether the texts are in a script without spaces between words, such as Chinese."""
    unspaced_count = total_count = 0
    for text in texts:
        unspaced_count += len(_UNSPACED_CHARACTER.findall(text))
        total_count += len(text) - text.count(" ")
    return unspaced_count > MIN_UNSPACED_FRACTION * total_count


def split_units(text: str, by_character: bool) -> list[str]:
    """The words or characters that an error rate counts, without case and punctuation."""
    words = _WORD.findall(_PUNCTUATION.sub(" ", unicodedata.normalize("NFKC", text).casefold().replace("’", "'")))
    return list("".join(words)) if by_character else words


def count_errors(hypotheses: list[list[str]], reference: list[str]) -> list[int]:
    """Each hypothesis's substitutions, deletions and insertions."""
    from rapidfuzz.distance import Levenshtein

    return [Levenshtein.distance(hypothesis, reference) for hypothesis in hypotheses]
