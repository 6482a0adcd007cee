"""Train/validation splits of rows and of corpora, in which no input is in both splits."""

import logging
import math
import random
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.messages import format_argument, format_setting

logger = logging.getLogger(__name__)


# The default validation sizes: a fraction, capped at a size that suffices to compare checkpoints.
VALID_ROW_FRACTION, MAX_VALID_ROWS = 0.1, 2000
MIN_ROWS_TO_SPLIT = 2000  # a tenth of fewer rows is too noisy to select a checkpoint, and is missed in training
LABELED_VALID_FACTOR = 5  # times √rows: validation only selects and calibrates, and its rows are missed in training
VALID_FRACTION, MAX_VALID_CHARACTERS = 0.05, 400_000
HOLDOUT_BLOCK_COUNT = 20
MIN_SEGMENT_LENGTH = 500
MAX_FORMULAIC_LENGTH = 32
MAX_DROPPED_FRACTION = 0.1  # of the training text, as copies of held-out lines
INVISIBLE_CHARACTERS = "\xad\u200b\u200c\u200d\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\ufeff"
KEY_CHARACTERS = str.maketrans("‘’‚ʼ“”„", "''''" + '"""', INVISIBLE_CHARACTERS)


@dataclass(frozen=True)
class Split:
    train: list[int]  # indices into the training data
    valid: list[int]  # indices into the validation data if it was given, and otherwise into the training data
    duplicate_count: int = 0  # training rows that were dropped because the validation data has their input
    validates_on_training_data: bool = False

    @property
    def summary(self) -> dict[str, int]:
        return {"dropped duplicates": self.duplicate_count} if self.duplicate_count else {}


def normalize_key(value: Any) -> Any:
    """Fold Unicode forms, case, whitespace, quote styles and a final period in a text or a nested sequence of texts."""
    if isinstance(value, list | tuple):
        return tuple(map(normalize_key, value))
    if not isinstance(value, str):
        return value
    if not value.isascii():
        value = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", value).casefold()).translate(KEY_CHARACTERS)
    return "".join(value.lower().split()).rstrip(".。")


def exclude_validation_rows(name: str, keys: Sequence[Hashable], valid_keys: Sequence[Hashable]) -> Split:
    """Drop the training rows whose key is in `valid_keys`, unless none would remain."""
    excluded, valid = set(valid_keys), list(range(len(valid_keys)))
    train = [index for index, key in enumerate(keys) if key not in excluded]
    if not train:
        logger.warning("Every row of %s is also a validation row, so the metrics are training metrics.", name)
        return Split(list(range(len(keys))), valid, validates_on_training_data=True)
    if duplicate_count := len(keys) - len(train):
        message = "%d of %d rows of %s are also in the validation data, and were dropped from training."
        logger.warning(message, duplicate_count, len(keys), name)
    return Split(train, valid, duplicate_count)


def split_rows(name: str, keys: Sequence[Hashable], fraction: float | None, seed: int) -> tuple[list[int], list[int]]:
    """Return the training and the validation indices. Rows with equal keys stay in one split."""
    distinct_keys = list(dict.fromkeys(keys))
    if len(distinct_keys) < 2:
        raise InputError(f"{name} has too few distinct rows to split. Add rows, or give {format_argument('valid')}.")
    default_count = min(VALID_ROW_FRACTION * len(distinct_keys), MAX_VALID_ROWS)
    count = default_count if fraction is None else fraction * len(distinct_keys)
    held_out = set(random.Random(seed).sample(distinct_keys, min(max(round(count), 1), len(distinct_keys) - 1)))
    train = [index for index, key in enumerate(keys) if key not in held_out]
    return train, [index for index, key in enumerate(keys) if key in held_out]


def split_labeled_rows(
    name: str,
    keys: Sequence[Hashable],
    classes: Sequence[Collection[str]],
    fraction: float | None,
    seed: int,
    is_legacy: bool = False,
) -> Split:
    """`split_rows`, except that small data is not split, and no class loses most of its rows to validation.

    `classes` has each row's classes, or is empty if the labels are not classes. `is_legacy` selects the default
    size of `split_rows`, on which runs with `validation_version=2` resume.
    """
    indices, held_out = list(range(len(keys))), set[Hashable]()
    if fraction is not None or len(set(keys)) >= MIN_ROWS_TO_SPLIT:
        if fraction is None and not is_legacy:
            fraction = min(VALID_ROW_FRACTION, LABELED_VALID_FACTOR / math.sqrt(len(set(keys))))
        held_out = {keys[index] for index in split_rows(name, keys, fraction, seed)[1]}
    keys_by_class: defaultdict[str, dict[Hashable, None]] = defaultdict(dict)
    for key, row_classes in zip(keys, classes, strict=False):
        for class_name in row_classes:
            keys_by_class[class_name][key] = None
    for _, class_keys in sorted(keys_by_class.items()):
        max_count = len(class_keys) // 2 if (fraction or 0) < 0.5 else len(class_keys) - 1
        held_out.difference_update([key for key in class_keys if key in held_out][max_count:])
    if not held_out:
        return Split(indices, indices, validates_on_training_data=True)
    train, valid = ([index for index in indices if (keys[index] in held_out) == is_valid] for is_valid in (False, True))
    return Split(train, valid)


def describe_training_metrics() -> str:
    return (
        "The metrics are measured on training rows, so they overstate the results on new data. For a held-out figure, "
        f"evaluate the model on other rows, or train with {format_argument('valid')} or "
        f"{format_setting('valid_share', 0.2)}."
    )


type Segment = tuple[int, str]  # a line's index, and all or part of its text


@dataclass(frozen=True)
class ReiterableLines:
    """Lines that can be iterated repeatedly without being held in memory."""

    read: Callable[[], Iterator[str]]

    def __iter__(self) -> Iterator[str]:
        return self.read()


@dataclass(frozen=True)
class CorpusSplit:
    train: ReiterableLines
    valid: ReiterableLines
    duplicate_count: int = 0  # lines that were dropped from either split
    validates_on_training_data: bool = False


@dataclass(frozen=True)
class _Duplicate:
    """A validation line that the training text has too."""

    length: int
    train_count: int
    valid_count: int
    hashes: set[int]  # of its spellings in both splits, so that filtering needs no normalization


def exclude_validation_lines(name: str, train: ReiterableLines, valid: ReiterableLines) -> CorpusSplit:
    """Drop the lines of `valid` from `train`, unless no text would remain."""
    duplicates, unique_train_length, _ = _find_duplicates(_iter_lines(train), _iter_lines(valid))
    if not duplicates:
        return CorpusSplit(train, valid)
    if not unique_train_length:
        return _validate_on_training_data(name, train, valid)
    hashes = _collect_hashes(duplicates)
    duplicate_count = sum(duplicate.train_count for duplicate in duplicates)
    logger.warning("Lines of %s that are in the validation data were dropped from training: %d.", name, duplicate_count)
    remaining_lines = ReiterableLines(lambda: (line for line in _iter_lines(train) if hash(line) not in hashes))
    return CorpusSplit(remaining_lines, valid, duplicate_count)


def split_corpus(
    name: str, lines: ReiterableLines, fraction: float | None, seed: int, deduplicate: bool
) -> CorpusSplit:
    """Hold out blocks of consecutive lines, which keep their context.

    With `deduplicate=False`, the split is that of release 0.2.0, on which its unfinished runs resume.
    """
    character_count = sum(map(len, filter(str.strip, lines)))
    fraction = min(VALID_FRACTION, MAX_VALID_CHARACTERS / character_count) if fraction is None else fraction
    segment_length = max(MIN_SEGMENT_LENGTH, int(fraction * character_count / HOLDOUT_BLOCK_COUNT))

    def iter_segments() -> Iterator[Segment]:
        return _iter_segments(lines, segment_length) if deduplicate else enumerate(lines)

    if (segment_count := sum(bool(text.strip()) for _, text in iter_segments())) < 2:
        raise InputError(f"{name} has too few lines of text to split. Add text, or give {format_argument('valid')}.")
    block_size = max(1, int(fraction * segment_count / HOLDOUT_BLOCK_COUNT))
    block_count = segment_count // block_size
    valid_block_count = min(max(round(fraction * block_count), 1), block_count - 1)
    valid_blocks = set(random.Random(seed).sample(range(block_count), valid_block_count))

    def iter_partition(is_valid: bool) -> Iterator[Segment]:
        index = 0
        for segment in iter_segments():
            if (index // block_size in valid_blocks) == is_valid:
                yield segment
            index += bool(segment[1].strip())

    def select_lines(is_valid: bool, dropped: list[_Duplicate]) -> ReiterableLines:
        hashes = _collect_hashes(dropped)
        return ReiterableLines(lambda: _join_segments(iter_partition(is_valid), hashes))

    if not deduplicate:
        return CorpusSplit(select_lines(False, []), select_lines(True, []))
    train_texts, valid_texts = (map(itemgetter(1), iter_partition(is_valid)) for is_valid in (False, True))
    duplicates, train_length, valid_length = _find_duplicates(train_texts, valid_texts)
    held_out, trained = _assign_duplicates(duplicates, train_length, valid_length)
    if trained and not (held_out or valid_length):
        return _validate_on_training_data(name, select_lines(False, []), select_lines(True, []))
    duplicate_count = sum(line.train_count for line in held_out) + sum(line.valid_count for line in trained)
    return CorpusSplit(select_lines(False, held_out), select_lines(True, trained), duplicate_count)


def _assign_duplicates(
    duplicates: list[_Duplicate], unique_train_length: int, unique_valid_length: int
) -> tuple[list[_Duplicate], list[_Duplicate]]:
    """Return the duplicates to keep in validation, and those to keep in training.

    Training keeps them, except that validation takes the rarest until it has half of its original text.
    """
    duplicates = sorted(duplicates, key=lambda duplicate: duplicate.train_count)
    budget = MAX_DROPPED_FRACTION * (unique_train_length + sum(line.length * line.train_count for line in duplicates))
    deficit = (sum(duplicate.length * duplicate.valid_count for duplicate in duplicates) - unique_valid_length) / 2
    for index, duplicate in enumerate(duplicates):
        budget -= duplicate.length * duplicate.train_count
        if deficit <= 0 or budget < 0:
            return duplicates[:index], duplicates[index:]
        deficit -= duplicate.length * duplicate.valid_count
    return duplicates, []


def _find_duplicates(train: Iterable[str], valid: Iterable[str]) -> tuple[list[_Duplicate], int, int]:
    """Return the shared lines, and the character counts of the training and the validation lines that are not shared.

    Any corpus repeats blank lines and short formulaic ones, such as a speaker's name. They are not duplicates.
    """
    lengths: dict[int, int] = {}
    valid_counts: Counter[int] = Counter()
    train_counts: Counter[int] = Counter()
    spellings: defaultdict[int, set[int]] = defaultdict(set)
    for line in valid:
        key = hash(text := normalize_key(line))
        lengths[key] = len(text)
        valid_counts[key] += 1
        spellings[key].add(hash(line))
    unique_train_length = 0
    for line in train:
        if (key := hash(text := normalize_key(line))) in lengths:
            train_counts[key] += 1
            spellings[key].add(hash(line))
        else:
            unique_train_length += len(text)

    # Short is relative to the line that a typical character is in, so a corpus of short lines is deduplicated too.
    total_length = sum(length * valid_counts[key] for key, length in lengths.items())
    typical_length = sum(length**2 * valid_counts[key] for key, length in lengths.items()) / max(1, total_length)
    min_length = min(MAX_FORMULAIC_LENGTH, typical_length / 2)
    duplicates = [
        _Duplicate(lengths[key], count, valid_counts[key], spellings[key])
        for key, count in train_counts.items()
        if lengths[key] and (lengths[key] >= min_length or count == 1)
    ]
    unique_valid_length = sum(length * valid_counts[key] for key, length in lengths.items() if key not in train_counts)
    return duplicates, unique_train_length, unique_valid_length


def _collect_hashes(duplicates: list[_Duplicate]) -> set[int]:
    return {value for duplicate in duplicates for value in duplicate.hashes}


def _validate_on_training_data(name: str, train: ReiterableLines, valid: ReiterableLines) -> CorpusSplit:
    logger.warning("%s has no validation lines that training lacks, so the metrics are training metrics.", name)
    return CorpusSplit(train, valid, validates_on_training_data=True)


def _iter_lines(items: Iterable[str]) -> Iterator[str]:
    """An item from a table or a list may hold several lines."""
    return (line for item in items for line in item.removesuffix("\n").split("\n"))


def _iter_segments(items: Iterable[str], max_length: int) -> Iterator[Segment]:
    """Cut lines of over `max_length` characters, before whitespace where there is any."""
    pattern = re.compile(rf".{{1,{max_length}}}(?=\s|$)|.{{1,{max_length}}}")
    for index, line in enumerate(_iter_lines(items)):
        for text in pattern.findall(line) if len(line) > max_length else [line]:
            yield index, text


def _join_segments(segments: Iterable[Segment], excluded_hashes: set[int]) -> Iterator[str]:
    segments = (segment for segment in segments if hash(segment[1]) not in excluded_hashes)
    return ("".join(text for _, text in group) for _, group in groupby(segments, key=itemgetter(0)))
