"""Corpus statistics in bounded memory: sampling, counting words or characters, and selecting a vocabulary type."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import regex

from hf_gpt1_lstm.tokenization.encoding import UNKNOWN, UNSPACED, batch_by_length, iter_line_chunks

BLOCK_CHARACTERS = 1 << 14
MAX_SAMPLE_BYTES = 1 << 25
MAX_DISTINCT_UNITS = 1 << 21
MAX_TRACKED_LINES = 1 << 20
MAX_ACCIDENTAL_COPIES = 3
PENN_TREEBANK_SHA256 = "5362f6bf1ef4dab92faf2da143c39e3dc8b6256213df1ad7ef9b7f5d28bec506"  # of its sorted words

# Punctuation that a word tokenizer would have separated. Other periods may be abbreviations.
_ATTACHED_PUNCTUATION = regex.compile(r"\w[,;:!?。，！？、।؟،](?!\d)|\w\.[\"'”’)]? *\n|\p{Ll}{4}\. +\p{Lu}")


class DeduplicatedLines:
    """`lines` without the first few duplicates of each, so that a row that was entered twice counts once.

    A line with over MAX_ACCIDENTAL_COPIES copies is a common phrase, and its further copies count.
    """

    def __init__(self, lines: Iterable[str]) -> None:
        self.lines = lines

    def __iter__(self) -> Iterator[str]:
        copy_counts: dict[int, int] = {}
        for item in self.lines:
            for line in item.removesuffix("\n").split("\n"):
                key = hash(line.strip())
                copy_counts[key] = copy_count = copy_counts.get(key, 0) + 1
                if not 1 < copy_count <= MAX_ACCIDENTAL_COPIES:
                    yield line
                if len(copy_counts) > MAX_TRACKED_LINES:
                    copy_counts.clear()


def iter_blocks(lines: Iterable[str]) -> Iterator[str]:
    """The corpus as strings of a few hundred lines each, normalized to NFC."""
    for batch in batch_by_length(iter_line_chunks(lines), BLOCK_CHARACTERS):
        yield unicodedata.normalize("NFC", "".join(batch))


def sample_blocks(lines: Iterable[str]) -> list[str]:
    """Every block of a small corpus; of a large one every second, fourth, ..., up to MAX_SAMPLE_BYTES."""
    sample: list[bytes] = []
    size, stride = 0, 1
    for index, block in enumerate(iter_blocks(lines)):
        if index % stride == 0:
            sample.append(block.encode())
            size += len(sample[-1])
        if size > MAX_SAMPLE_BYTES:
            sample, stride = sample[::2], 2 * stride
            size = sum(map(len, sample))
    return [block.decode() for block in sample]


def count_units(lines: Iterable[str], split: Callable[[str], Iterable[str]]) -> Counter[str]:
    """Count the results of `split` over the corpus. Beyond `MAX_DISTINCT_UNITS`, the rarer half is discarded."""
    counts: Counter[str] = Counter()
    for block in iter_blocks(lines):
        counts.update(split(block))
        if len(counts) > MAX_DISTINCT_UNITS:
            counts = Counter(dict(counts.most_common(MAX_DISTINCT_UNITS // 2)))
    # If most of the text would be unknown without them, the duplicates are intentional.
    if isinstance(lines, DeduplicatedLines) and _compute_singleton_fraction(counts) > 0.5:
        return count_units(lines.lines, split)
    return counts


def _compute_singleton_fraction(counts: Counter[str]) -> float:
    """The Good-Turing estimate of the out-of-vocabulary rate of new text."""
    return sum(frequency == 1 for frequency in counts.values()) / max(counts.total(), 1)


def is_unsegmented(text: str) -> bool:
    """Much of the text is in an unspaced script, in runs that are longer than words."""
    runs = regex.findall(f"[{UNSPACED}]+", text)
    character_count = sum(map(len, runs))
    return character_count > 0.3 * len("".join(text.split())) and character_count > 2.5 * len(runs)


def is_pretokenized(text: str) -> bool:
    """Spaces alone separate the tokens, as in `he said , " no . "`."""
    return not is_unsegmented(text) and len(_ATTACHED_PUNCTUATION.findall(text)) < 0.01 * len(text.split())


def has_unknown_markers(counts: Counter[str]) -> bool:
    """The corpus has a fixed vocabulary, and <unk> in place of every other word."""
    return counts[UNKNOWN] > 0.001 * counts.total()


def is_penn_treebank(counts: Counter[str]) -> bool:
    """The words are exactly the published vocabulary, on which the papers report perplexity."""
    return hashlib.sha256(" ".join(sorted(counts)).encode()).hexdigest() == PENN_TREEBANK_SHA256


def select_vocabulary(text: str) -> str:
    if is_unsegmented(text):
        vocabulary, counts = "char", Counter(text)
    elif is_pretokenized(text):
        vocabulary, counts = "word", Counter(text.split())
    else:
        return "bpe"
    return vocabulary if _compute_singleton_fraction(counts) < 0.05 else "bpe"
