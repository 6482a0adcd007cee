"""Training pairs with random names and literals, which teach copying even if the data has none.

The decoder's own attention aligns the words of a pair. Each string replaces or adjoins two aligned words.
"""

import math
import random
import string

import numpy as np
import torch
from torch import Tensor

from .modeling_utils import IGNORE_INDEX
from .source_spans import WORD, TokenTexts

MAX_EDITS = 3  # of a pair
MAX_NEW_TOKENS = 10  # of a pair; the longest pair sets the cost of the batch
NAME_PROBABILITY = 0.5  # the other strings are literals
# The parts of a syllable. Repetition makes a part more probable.
ONSETS = [*"bbcddfgghhjkkllmmnnpqrrssttvwxyz", "br", "ch", "cl", "dr", "fl", "fr", "gr", "kr", "kw", "ph", "pr", "sch"]
ONSETS += ["sh", "st", "sz", "th", "tr", "zh", ""]
VOWELS = [*"aaaaaaeeeeeiiiiioooouuuy", "ai", "au", "ea", "ee", "ei", "ia", "ie", "oo", "ou"]
CODAS = [""] * 24 + [*"cdfghkllmnnnrrrsstvxz", "ck", "ld", "ll", "nd", "ng", "nn", "rd", "rg", "rt", "ss", "tt", "tz"]
ACCENTED_LETTERS = [letter for letter in map(chr, range(0xC0, 0x180)) if letter.islower()]

type Edit = tuple[range, range]  # the source tokens and the target tokens that a string replaces


@torch.compiler.disable
def augment_pairs(
    vocabulary: TokenTexts, source_ids: Tensor, labels: Tensor, weights: Tensor, fraction: float
) -> tuple[Tensor, Tensor] | None:
    """The sources, padded with -1, and the labels of new pairs from `fraction` of the rows. `weights` is (B, T, S)."""
    rng, pairs = (
        random.Random(int(torch.randint(2**62, ()))),
        list[tuple[list[int], list[int]]](),
    )  # seeded like dropout
    pair_count = math.floor(fraction * len(labels) + rng.random())
    sources, targets, alignments = (tensor.cpu().numpy() for tensor in (source_ids, labels, weights.detach().float()))
    for row in rng.sample(range(len(labels)), len(labels)):
        is_source, is_target = sources[row] >= 0, targets[row] != IGNORE_INDEX
        if len(pairs) < pair_count and is_source.any() and is_target.any():
            source, target = sources[row, is_source].tolist(), targets[row, is_target].tolist()
            if pair := augment_pair(vocabulary, source, target, alignments[row, is_target][:, is_source], rng):
                pairs.append(pair)
    if not pairs:
        return None
    new_sources, new_targets = zip(*pairs, strict=True)
    return source_ids.new_tensor(_pad_rows(new_sources, -1)), labels.new_tensor(_pad_rows(new_targets, IGNORE_INDEX))


def _pad_rows(rows: tuple[list[int], ...], padding_value: int) -> list[list[int]]:
    """To a multiple of 4, since oneDNN compiles a kernel for each shape."""
    length = 4 * math.ceil(max(map(len, rows)) / 4)
    return [row + [padding_value] * (length - len(row)) for row in rows]


def augment_pair(
    vocabulary: TokenTexts, source: list[int], target: list[int], weights: np.ndarray, rng: random.Random
) -> tuple[list[int], list[int]] | None:
    """None if a new string is too long, or merges with its neighbor in the source so that it cannot be copied."""
    edits = _sample_edits(vocabulary, source, target, weights, rng)
    strings = [vocabulary.encode(_sample_string(vocabulary, rng)) for _ in edits]
    while len(edits) > 1 and sum(map(len, strings)) > MAX_NEW_TOKENS:
        del edits[-1], strings[-1]
    if len(strings[0]) > MAX_NEW_TOKENS:
        return None
    new_source, new_target = source.copy(), target.copy()
    for side, ids in enumerate((new_source, new_target)):
        for edit, new_ids in sorted(zip(edits, strings, strict=True), key=lambda pair: -pair[0][side].start):
            ids[edit[side].start : edit[side].stop] = new_ids
    old_spans, new_spans = (
        {tuple(ids[start:end]) for start, end, _ in vocabulary.find_spans(ids)} for ids in (source, new_source)
    )
    target_text = "".join(vocabulary.decode(new_target))
    is_copyable = all("".join(vocabulary.decode(list(span))) in target_text for span in new_spans - old_spans)
    return (new_source, new_target) if is_copyable else None


def _sample_edits(
    vocabulary: TokenTexts, source: list[int], target: list[int], weights: np.ndarray, rng: random.Random
) -> list[Edit]:
    (source_units, source_words), (target_units, target_words) = (
        _split_units(vocabulary, ids) for ids in (source, target)
    )
    weights = np.add.reduceat(weights, [unit.start for unit in source_units], axis=1)
    weights = weights[[unit.start for unit in target_units]]  # (target units, source units)
    best_sources, best_targets = weights.argmax(axis=1).tolist(), weights.argmax(axis=0).tolist()
    links = [(j, i) for i, j in enumerate(best_sources) if best_targets[j] == i]
    word_links = {(j, i) for j, i in links if j in source_words and i in target_words}
    target_texts = vocabulary.decode(target)

    def is_same_word(i: int, j: int) -> bool:
        """In a script without spaces, several target units translate the source unit `j`."""
        return i in target_words and best_sources[i] == j and not target_texts[target_units[i].start].startswith(" ")

    edits: list[Edit] = []
    for j, i in rng.choices(links, [weights[i, j] ** 2 + 1e-9 for j, i in links], k=rng.randint(1, MAX_EDITS)):
        first, last, source_last = i, i, j
        while is_same_word(first, j) and is_same_word(first - 1, j):
            first -= 1
        if (j + 1, i + 1) in word_links and rng.random() < 0.3:  # a name may replace a phrase
            source_last, last = j + 1, i + 1
        while is_same_word(last + 1, source_last):
            last += 1
        bounds = (
            (source_units[j].start, source_units[source_last].stop),
            (target_units[first].start, target_units[last].stop),
        )
        # The indices into `bounds`: insert before the words, insert after them, or replace them.
        a, b = rng.choice([(0, 0), (1, 1), (0, 1), (0, 1)]) if (j, i) in word_links else (0, 0)
        edit = range(bounds[0][a], bounds[0][b]), range(bounds[1][a], bounds[1][b])
        if all(x.stop < y.start or y.stop < x.start for other in edits for x, y in zip(edit, other, strict=True)):
            edits.append(edit)
    return edits


def _split_units(vocabulary: TokenTexts, ids: list[int]) -> tuple[list[range], set[int]]:
    """The spans and each token outside them, in order; and the indices of the words among those."""
    spans, units, words = {span.start: span for span in vocabulary.find_spans(ids)}, list[range](), set()
    while (start := units[-1].stop if units else 0) < len(ids):
        if start in spans and spans[start].type == WORD:
            words.add(len(units))
        units.append(range(start, spans[start].end if start in spans else start + 1))
    return units, words


def _sample_string(vocabulary: TokenTexts, rng: random.Random) -> str:
    if rng.random() < NAME_PROBABILITY:
        separators = rng.choices([[" "], [" ", " "], [" ", "-"]], [0.72, 0.24, 0.04])[0]
        return "".join(separator + _sample_name(vocabulary, rng) for separator in separators)
    # The decoder reads only the first token of a literal, so only its beginning needs to vary.
    prefix = rng.choice(["", "", rng.choice(string.punctuation + "€😀"), _sample_name(vocabulary, rng)[:4]])
    return f" {rng.choice([prefix, prefix.lower()])}{rng.randrange(10 ** rng.randint(1, 3))}"


def _sample_name(vocabulary: TokenTexts, rng: random.Random) -> str:
    if rng.random() < 0.08:
        return "".join(rng.choices(string.ascii_uppercase, k=rng.randint(2, 5)))
    syllable_count = rng.choice([1, 2, 2, 2, 3, 3])
    parts = [rng.choice(options) for _ in range(syllable_count) for options in (ONSETS, VOWELS, CODAS)]
    if rng.random() < 0.2:
        parts[0] = ""
    if rng.random() < 0.1:
        parts[rng.randrange(len(parts))] = rng.choice(ACCENTED_LETTERS)
    if rng.random() < 0.3 and (token := rng.choice(vocabulary.texts).strip()).isascii() and token.isalpha():
        parts.insert(rng.choice([0, len(parts)]), token)  # names often contain a common word
    return "".join(parts).capitalize()
