"""Splitting a paragraph into sentences, by rules that need no language setting."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import regex

from hf_gpt1_lstm.models.source_spans import UNSPACED_LETTERS, UNSPACED_PUNCTUATION

# An initial, a word without vowels ("Mrs", "bzw"), a few others, or a German ordinal ("am 3. Mai").
_ABBREVIATION = (
    r"(?:^|[\s.(])(?:\p{L}|[B-DF-HJ-NP-TV-XZb-df-hj-np-tv-xz][b-df-hj-np-tv-xz]+|Prof|Mme|Sra|ca"
    r"|(?i:[ai]m|[vz][ou][mr]|d(?:e[mnrs]|ie|as)|(?:sein|ihr)e[mnr]?) \d+)\."
)
_NUMBER_LABEL = r"(?<=\b\p{Lu}\p{Ll}{1,3}\.) \d"  # as in "Fig. 3"
_CLOSERS = r"[\p{Pe}\p{Pf}\p{Pi}\"']*+"
_OTHER_BOUNDARIES = r"|[。！？]++[\p{Pe}\p{Pf}]*+\s*|\n\s*\n\s*|\n\s*+(?!\p{Ll})"
_SENTENCE_END = rf"[.!?…؟।۔։።](?<!{_ABBREVIATION})(?!{_NUMBER_LABEL}){_CLOSERS}\s++"
_CASELESS_BOUNDARY = regex.compile(_SENTENCE_END + _OTHER_BOUNDARIES)
_CASED_BOUNDARY = regex.compile(rf"{_SENTENCE_END}(?!\p{{Ll}}){_OTHER_BOUNDARIES}")
_WORD = regex.compile(rf"[{UNSPACED_LETTERS}]|[^\s{UNSPACED_LETTERS}{UNSPACED_PUNCTUATION}]+")
_CLAUSE_END = regex.compile(r"[,;:，；：、]\s*$")
_UNSPACED_END = regex.compile(rf"[{UNSPACED_LETTERS}{UNSPACED_PUNCTUATION}][\p{{Pf}}.!?]*$")


def split_sentences(text: str) -> list[str]:
    """The sentences, each with the whitespace after it, so that they concatenate to `text`."""
    boundary = _CASELESS_BOUNDARY if text == text.lower() else _CASED_BOUNDARY
    # Punctuation or an emoji after the last word belongs to the last sentence.
    last_index = next((index for index in reversed(range(len(text))) if text[index].isalnum()), -1)
    ends = [match.end() for match in boundary.finditer(text) if match.end() <= last_index]
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)])]


def split_long_sentence(text: str, max_words: int) -> Iterator[str]:
    """Halve `text` until each part has at most `max_words`, after a clause if one ends in its middle half."""
    starts = [match.start() for match in _WORD.finditer(text)]
    if (count := len(starts)) <= max_words:
        yield text
        return
    indices = sorted(range(max(count // 4, 1), count - count // 4), key=lambda index: abs(2 * index - count))
    index = next((i for i in indices if _CLAUSE_END.search(text, starts[i - 1], starts[i])), indices[0])
    for part in (text[: starts[index]], text[starts[index] :]):
        yield from split_long_sentence(part, max_words)


def join_sentences(sources: Sequence[str], translations: Sequence[str]) -> str:
    """Keep the line breaks after `sources`. Elsewhere a space separates sentences, except in an unspaced script."""
    parts = []
    for source, translation in zip(sources, translations, strict=True):
        line_breaks = "\n" * source[len(source.rstrip()) :].count("\n")
        parts += [translation, line_breaks or ("" if _UNSPACED_END.search(translation) else " ")]
    return "".join(parts[:-1])
