"""What to read from the data: the columns of each field, and the split, both matched by name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.messages import format_argument, format_values

type Columns = Mapping[str, str | int | Sequence[str | int]]  # field -> column names, or positions from 1
type SavedColumns = Mapping[str, Sequence[str]] | None
type ColumnIndices = dict[str, list[int]]  # field -> column indices


@dataclass(frozen=True)
class ReadOptions:
    """The options of every reader."""

    columns: Columns | None = None  # the user's overrides, which must match
    saved_columns: SavedColumns = None  # the model's training columns, used where they match
    encoding: str = "utf-8"
    split: str = "train"  # to read, if the data holds several
    keep_columns: bool = False  # fill `Rows.input_columns`


DEFAULT_OPTIONS = ReadOptions()


@dataclass(frozen=True)
class FieldSpec:
    """One input or target of a task. A tuple among the `aliases` is a group of columns used together.

    The `value_type` "texts" is a list, "references" is one text or a list without its blank items, and "cells" is
    a text whose cells are returned unconverted.
    """

    name: str
    value_type: Literal["text", "texts", "references", "cells", "label", "image"] = "text"
    aliases: tuple[str | tuple[str, ...], ...] = ()
    is_line: bool = False  # in a directory of text files, a row is a line and not a whole file


class ColumnError(InputError):
    """No column matches a field."""


def normalize_name(name: str) -> str:
    return re.sub(r'[\s_"\ufeff-]', "", name).casefold()


def parse_columns(columns: Columns | None, fields: Sequence[FieldSpec]) -> dict[str, list[str]]:
    """Validate the user's `columns`, and return each field's names and positions as strings."""
    parsed, field_names = {}, [field.name for field in fields]
    for name, value in (columns or {}).items():
        if name not in field_names:
            expected = format_values(field_names)
            raise InputError(f"{format_argument('columns')} names the field {name!r}, but the fields are {expected}.")
        parts = value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value
        parsed[name] = [str(part).strip() for part in parts]
        if not parsed[name] or not all(parsed[name]):
            raise InputError(f"{format_argument('columns', {name: value})} lacks a name. Give NAME or NAME,NAME.")
    return parsed


class ColumnResolver:
    """Matches `fields` to a header: by the user's overrides, or else by the saved columns and the aliases."""

    def __init__(self, fields: Sequence[FieldSpec], options: ReadOptions = DEFAULT_OPTIONS) -> None:
        self.fields, self.options = fields, options
        self.field_names = [field.name for field in fields]
        self.value_types = [field.value_type for field in fields]
        self.overrides, self.saved_columns = parse_columns(options.columns, fields), options.saved_columns or {}
        self._candidates: dict[str, list[list[str]]] = {}
        for field in fields:
            groups = [[alias] if isinstance(alias, str) else list(alias) for alias in (field.name, *field.aliases)]
            if saved := list(map(str, self.saved_columns.get(field.name, ()))):
                # Positions match almost any file, so they have the lowest priority.
                groups.insert(len(groups) if all(map(str.isdecimal, saved)) else 0, saved)
            self._candidates[field.name] = [self.overrides[field.name]] if field.name in self.overrides else groups
        aliases = [alias for field in fields for alias in (field.name, *field.aliases) if isinstance(alias, str)]
        names = [name for groups in self._candidates.values() for group in groups for name in group]
        self.has_positions = any(map(str.isdecimal, names))
        self._column_names = {normalize_name(name) for name in names + aliases if not name.isdecimal()}

    def is_column_name(self, cell: str) -> bool:
        return normalize_name(cell) in self._column_names

    def match_header(self, source: str, header: Sequence[str], *, use_saved_positions: bool = True) -> ColumnIndices:
        matches: ColumnIndices = {}
        for field in sorted(self.fields, key=lambda field: field.name not in self.overrides):
            is_override = field.name in self.overrides
            used_indices = set() if is_override else {index for indices in matches.values() for index in indices}
            for group in self._candidates[field.name]:
                indices = [_find_index(source, header, name, use_saved_positions or is_override) for name in group]
                if -1 not in indices and used_indices.isdisjoint(indices):
                    matches[field.name] = indices
                    break
            else:
                expected = f"{format_values(group)} for" if is_override else "for"
                raise ColumnError(
                    f"{source} has no column {expected} {field.name!r}. Its first row has {format_values(header)}. "
                    f"Select one with {format_argument('columns', {field.name: 'NAME'})}, "
                    f"or by position from 1 to {len(header)}."
                )
            if field.value_type in ("label", "image") and len(indices) > 1:
                raise InputError(f"The field {field.name!r} takes one column, not {format_values(group)}.")
        return {name: matches[name] for name in self.field_names}

    def match_keys(self, source: str, keys: Sequence[str]) -> ColumnIndices:
        """As `match_header`, for rows that are dicts. A single key matches a single field, whatever its name."""
        is_single = len(keys) == len(self.fields) == 1 and not self.overrides
        return {self.field_names[0]: [0]} if is_single else self.match_header(source, keys)


def _find_index(source: str, header: Sequence[str], name: str, use_positions: bool) -> int:
    """The index of the column with this name or position, or -1."""
    if name.isdecimal():
        return int(name) - 1 if use_positions and 1 <= int(name) <= len(header) else -1
    matches = [index for index, cell in enumerate(header) if cell == name]
    matches = matches or [index for index, cell in enumerate(header) if normalize_name(cell) == normalize_name(name)]
    if len(matches) > 1:
        raise InputError(
            f"{source} has {len(matches)} columns named {name!r}. Rename one, or select by position, "
            f"such as {format_argument('columns', {'FIELD': matches[0] + 1})}."
        )
    return matches[0] if matches else -1


PREDICTION_SPLIT = "predict"  # requested by `predict` and `score`, which neither train nor evaluate
SELECT_ALL = "all"  # NAME@all disables split selection

# The first match wins, so a name such as "train_and_test" is never training data.
SPLIT_PATTERNS = {
    "validation": "(train)?(val|valid|validate|validation|dev|devel|development)|newsdev|testa",
    "test": "(news|dev)?test(ing|b|s)?|tst",
    "holdout": "eval|evaluation|holdout|heldout",
    "train": "train|training|trn",
}
SPLIT_WORDS = {split: re.compile(f"({words})(set|data|dataset|split)?") for split, words in SPLIT_PATTERNS.items()}
# For each request, the splits that serve it, in order of preference.
PREFERRED_SPLITS = {
    "train": ("train",),
    "validation": ("validation", "holdout"),
    "test": ("test", "holdout"),
    PREDICTION_SPLIT: ("test", "holdout"),
}


def split_words(name: str) -> list[str]:
    """Split at case changes and non-letters: "wnut17trainSet" gives wnut, train and set."""
    name = re.sub(r"(?i)(hold|held)[ _-]?out", "holdout", name)
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower())


@lru_cache(1024)
def parse_split(name: str) -> str | None:
    """The split that a word of `name` denotes, if any."""
    words = split_words(name)
    return next((split for split, pattern in SPLIT_WORDS.items() if any(map(pattern.fullmatch, words))), None)


def is_split_name(name: str) -> bool:
    """Whether `name` denotes a split and nothing else: true for "dev1", false for "dev notes"."""
    return any(pattern.fullmatch("".join(split_words(name))) for pattern in SPLIT_WORDS.values())


def select_split(source: str, splits: Mapping[str, str | None], requested: str, remedy: str) -> list[str]:
    """The keys of `splits` that serve `requested`. A single split serves unless it mixes training and evaluation."""
    for split in PREFERRED_SPLITS[requested]:
        if names := [name for name in splits if splits[name] == split]:
            return names
    actual = set(splits.values())
    # Training takes no held-out split, and evaluation no training split.
    excluded = {"train": set(SPLIT_WORDS), PREDICTION_SPLIT: set()}.get(requested, {"train"})
    if len(actual) == 1 and actual.isdisjoint(excluded):
        return list(splits)
    expected = PREFERRED_SPLITS[requested][0]
    raise InputError(f"{source} has no split {expected!r}, only {format_values(list(splits))}. {remedy}")


def select_part(source: str, names: Sequence[str], requested: str, selector: str | None, remedy: str) -> str:
    """Select the sheet or key that `selector` names, or else the only one that serves `requested`."""
    if selector is not None:
        if matches := [name for name in names if name.strip().casefold() == selector.strip().casefold()]:
            return matches[0]
        raise InputError(f"{source} has no part {selector!r}, only {format_values(names)}. {remedy}")
    matches = select_split(source, {name: parse_split(name) for name in names}, requested, remedy)
    if len(matches) > 1:
        raise InputError(f"{source} has several matching parts: {format_values(matches)}. {remedy}")
    return matches[0]
