"""The units that the pointer copies whole: words, and literals such as numbers, codes, URLs and placeholders.

A capitalized word that training has not seen, nor most of its parts, is a name and counts as a literal.
The rules read the text of the token ids, so `forward` needs no tokenizer. B: batch, S: source length.
"""

import codecs
from bisect import bisect_left
from collections.abc import Set
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import regex
import torch
from torch import Tensor

# The types of spans. A short literal is one token that a translation may spell out: "2" as "two".
NO_SPAN, WORD, SHORT_LITERAL, LITERAL = range(4)

MIN_PART_LENGTH = 4  # in letters, of a known word inside a compound or an inflected form
MIN_KNOWN_FRACTION = 0.6  # of the letters of a word that is not a name

TOKEN_SEPARATOR = "\t"  # in `config.token_texts`
SPECIAL_TEXT = "\n"  # the text of a special token and of padding, which no span includes
# The scripts that are written without spaces between words, and their punctuation.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
UNSPACED_LETTERS = UNSPACED + "ー"
UNSPACED_PUNCTUATION = "、。〈-】！（），：；？～・"

_SYLLABLES = rf"{UNSPACED_LETTERS}\p{{Hangul}}"  # Korean attaches its particles to a literal
# Tags, entities, escapes, bold marks and emoji are literals that do not include the words that they touch.
_EMOJI = r"[\p{Extended_Pictographic}\p{Regional_Indicator}\p{Emoji_Modifier}][\u200d\ufe0f]*"
_DELIMITED = rf"</?\w[^<>\n]*>|&#?\w+;|\\[nt](?!\p{{Ll}})|\*\*+|(?:{_EMOJI})+"
_ELLIPSIS_DOT = r"\.\.\.|(?<=\.)\.\.|(?<=\.\.)\."
_CHARACTER = rf"(?:(?!{_DELIMITED}|{_ELLIPSIS_DOT})[^\s—…{_SYLLABLES}{UNSPACED_PUNCTUATION}])"
# A run of characters is a literal if it has a digit or a symbol, or looks like a domain, a file name or a path.
_LITERAL_MARK = rf"[\p{{N}}\p{{Sc}}\p{{Sm}}\p{{So}}#%&*@^\\_{{}}\[\]§]|[.:]\p{{Ll}}{{2}}|/{_CHARACTER}*/"
_HAS_LITERAL_MARK = rf"(?={_CHARACTER}*?(?={_CHARACTER})(?:{_LITERAL_MARK}))"
_NUMBER_IN_COMPOUND = r"\d+(?=(?:-\p{L}\p{Ll}{2,})+(?![\w-]))"  # as in "3-year-old"
# Braces may enclose spaces. Final punctuation and a possessive belong to the sentence.
_RUN = rf"(?:\{{[\w .]*\}}|{_CHARACTER})+(?<![.,;:!?…]|['’]s)(?!s\b)"
_LETTERS = rf"[[\p{{L}}\p{{M}}]--[{_SYLLABLES}]]+"
_SPAN = regex.compile(
    rf" ?(?:(?P<literal>{_DELIMITED}|{_HAS_LITERAL_MARK}(?:{_NUMBER_IN_COMPOUND}|{_RUN}))"
    rf"|{_LETTERS}(?:[-'’](?=\p{{Lu}}){_LETTERS})*|[{_SYLLABLES}])",
    regex.VERSION1,
)
_WORD = regex.compile(_LETTERS, regex.VERSION1)
_SUFFIX = regex.compile(rf"\d|{_LETTERS}", regex.VERSION1)
_NAME_PREFIX = regex.compile(rf" ?{_CHARACTER}*", regex.REVERSE)
_CLOSER = regex.compile(r"[\p{Pe}\p{Pi}\p{Pf}\"]?")
_SHORT_LITERAL = regex.compile(r" ?(?:\d\d?|&)")
_BYTE_TOKEN = regex.compile(r"<0x([0-9A-F]{2})>")


class Span(NamedTuple):
    start: int
    end: int
    type: int


def list_words(text: str) -> list[str]:
    """The runs of letters, in scripts that are written with spaces."""
    return _WORD.findall(text)


def is_unseen_name(word: str, known_words: Set[str]) -> bool:
    """`known_words` are in lower case. The test is the largest number of letters that they cover without overlap."""
    if word == word.lower() or known_words >= set(list_words(word := word.lower())):
        return False
    covered = [0] * (len(word) + 1)  # of each prefix
    for end in range(1, len(word) + 1):
        starts = (
            start for start in range(max(end - 32, 0), end - MIN_PART_LENGTH + 1) if word[start:end] in known_words
        )
        covered[end] = max([covered[end - 1], *(covered[start] + end - start for start in starts)])
    return covered[-1] < MIN_KNOWN_FRACTION * len(word)


class TokenTexts:
    """A byte-pair vocabulary, parsed from `config.token_texts`."""

    def __init__(self, token_texts: str) -> None:
        self.texts = token_texts.split(TOKEN_SEPARATOR)
        matches = enumerate(map(_BYTE_TOKEN.fullmatch, self.texts))
        self.bytes = {token_id: bytes.fromhex(match[1]) for token_id, match in matches if match}
        self.ids = {text: token_id for token_id, text in enumerate(self.texts)}
        # The tokens that would extend the word or the number before them.
        self.suffix_ids = [i for i in range(len(self.texts)) if _SUFFIX.match(self.decode([i])[0])]

    def decode(self, ids: list[int]) -> list[str]:
        """Each token's text. A character of several byte tokens is the text of the last."""
        texts = [self.texts[token_id] if 0 <= token_id < len(self.texts) else SPECIAL_TEXT for token_id in ids]
        if self.bytes.keys().isdisjoint(ids):
            return texts
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return [decoder.decode(self.bytes.get(i) or text.encode()) for i, text in zip(ids, texts, strict=True)]

    def encode(self, text: str) -> list[int]:
        """Merges were learned in the order of their ids, so the pair with the lowest id is merged first."""
        parts = list(text)
        while merges := [(self.ids[a + b], i) for i, (a, b) in enumerate(pairwise(parts)) if a + b in self.ids]:
            index = min(merges)[1]
            parts[index : index + 2] = [parts[index] + parts[index + 1]]
        tokens = ([part] if part in self.ids else [f"<0x{byte:02X}>" for byte in part.encode()] for part in parts)
        return [self.ids[token] for group in tokens for token in group]

    def find_spans(self, ids: list[int], known_words: Set[str] = frozenset()) -> list[Span]:
        """Adjacent literals are one span, and so is a text without words. Punctuation is in no span."""
        texts = self.decode(ids)
        offsets, spans = [0, *accumulate(map(len, texts[:-1]))], list[Span]()
        for match in _SPAN.finditer(source := "".join(texts)):
            start, end = bisect_left(offsets, match.start()), bisect_left(offsets, match.end())
            if start == end:  # the match is inside the previous token
                continue
            is_name = known_words and end - start > 1 and is_unseen_name(match[0].lstrip(), known_words)
            if is_name and match["literal"] is None and not match[0].startswith(" "):
                # Without the space before its quote or bracket, the name would be joined to the previous output word.
                prefix: Any = _NAME_PREFIX.match(source, 0, match.start())
                closer: Any = _CLOSER.match(source, match.end())
                start, end = bisect_left(offsets, prefix.start()), bisect_left(offsets, closer.end())
                spans = [span for span in spans if span.end <= start]
            if match["literal"] is None and not is_name:
                spans.append(Span(start, end, WORD))
            elif spans and spans[-1].type != WORD and spans[-1].end == start:
                spans[-1] = Span(spans[-1].start, end, LITERAL)
            else:
                is_short = end - start == 1 and _SHORT_LITERAL.fullmatch(match[0])
                spans.append(Span(start, end, SHORT_LITERAL if is_short else LITERAL))
        if any(span.type == WORD for span in spans):
            return spans
        indices = [index for index, text in enumerate(texts) if text != SPECIAL_TEXT]
        return [Span(indices[0], indices[-1] + 1, LITERAL)] if indices else []


parse_token_texts = lru_cache(maxsize=8)(TokenTexts)


@lru_cache(maxsize=8)
def parse_known_words(known_words: str) -> frozenset[str]:
    return frozenset(known_words.split())


@torch.compiler.disable
def label_spans(token_texts: str, known_words: str, source_ids: Tensor) -> tuple[Tensor, Tensor]:
    """(B, S) each: the index at which a token's span starts, and the span's type. Padding has the id -1.

    Without `token_texts`, each token is a word. Without `known_words`, no word is a name.
    """
    if not token_texts:
        starts = torch.arange(source_ids.shape[1], device=source_ids.device).expand_as(source_ids)
        return starts, torch.where(source_ids >= 0, WORD, NO_SPAN)
    vocabulary, rows = parse_token_texts(token_texts), []
    for ids in source_ids.tolist():
        row_starts, row_types = list(range(len(ids))), [NO_SPAN] * len(ids)
        for start, end, span_type in vocabulary.find_spans(ids, parse_known_words(known_words)):
            row_starts[start:end], row_types[start:end] = [start] * (end - start), [span_type] * (end - start)
        rows.append((row_starts, row_types))
    labels = source_ids.new_tensor(rows)
    return labels[:, 0], labels[:, 1]
