"""New texts from a sample of texts, for a teacher to label. The edits need not preserve a text's label."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import regex

from hf_gpt1_lstm.tokenization.encoding import LETTER, UNSPACED

# A unit is a word with its punctuation and trailing whitespace, or a character of a script without spaces.
UNIT = regex.compile(rf"(?:[{UNSPACED}]|[^\s{UNSPACED}]+)\s*")
WORD = regex.compile(rf"[{UNSPACED}]|(?:{LETTER}|['’])+")
WORD_DROPOUT = 0.2
MAX_REPLACEMENT_PROBABILITY = 0.5
COMMON_WORD_FREQUENCY = 0.002  # halves the replacement probability, so that function words mostly stay

type Row = tuple[str, ...]  # a text, or the texts of a pair


def count_words(rows: Iterable[Row]) -> Counter[str]:
    """The occurrences of each word, in lower case."""
    return Counter(word for row in rows for text in row for word in WORD.findall(text.lower()))


def count_units(row: Row) -> int:
    return sum(len(UNIT.findall(text)) for text in row)


def iter_augmented_rows(rows: Sequence[Row], neighbors: Mapping[str, Sequence[str]], seed: int) -> Iterator[Row]:
    """Endless variants of `rows`, each with one text edited. `neighbors` maps a word to its possible replacements."""
    rng, word_counts = random.Random(seed), count_words(rows)
    common_count = COMMON_WORD_FREQUENCY * word_counts.total() + 1

    def replace_word(match: regex.Match[str]) -> str:
        word = match[0].lower()
        probability = MAX_REPLACEMENT_PROBABILITY / (1 + word_counts[word] / common_count)
        return rng.choice(neighbors[word]) if neighbors.get(word) and rng.random() < probability else match[0]

    while True:
        for row in rng.sample(rows, len(rows)):
            index = rng.randrange(len(row))
            units = _edit_units(UNIT.findall(f"{row[index]} "), UNIT.findall(rng.choice(rows)[index]), rng)
            yield (*row[:index], WORD.sub(replace_word, "".join(units).strip()) or row[index], *row[index + 1 :])


def _edit_units(units: list[str], other_units: list[str], rng: random.Random) -> list[str]:
    """With equal probability: `units`, a subset of them, a span, or a prefix with a suffix of `other_units`."""
    match rng.choice(["none", "dropout", "span", "splice"]):
        case "dropout":
            return [unit for unit in units if rng.random() >= WORD_DROPOUT]
        case "span" if units:
            start, end = sorted(rng.sample(range(len(units) + 1), 2))
            return units[start:end]
        case "splice" if units and other_units:
            return units[: rng.randint(1, len(units))] + other_units[rng.randrange(len(other_units)) :]
    return units
