"""Grouping rows by the values of an input column, for `evaluate`."""

from collections import defaultdict
from typing import Any

from hf_gpt1_lstm.data.cells import parse_label_cell
from hf_gpt1_lstm.data.columns import normalize_name
from hf_gpt1_lstm.data.labels import sort_class_names
from hf_gpt1_lstm.data.readers.rows import Rows
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.messages import format_argument, format_values

MAX_GROUPS = 1000


def group_rows(rows: Any, column: str) -> dict[str, Any]:
    """The rows of each value, sorted. A row with a list is in the group of each item, and an empty cell's is ""."""
    argument = format_argument("group_by", column)
    if not isinstance(rows, Rows):
        raise InputError(f"{argument} needs a table with that column, but this data is not read as one. Omit it.")
    names = list(dict.fromkeys(name for columns in rows.input_columns for name in columns))
    matches = (name for name in names if normalize_name(str(name)) == normalize_name(column))
    if (name := column if column in names else next(matches, None)) is None:
        raise InputError(f"{argument} is no column of {rows.name}. Its columns are: {format_values(names) or 'none'}.")
    groups = defaultdict(list)
    for index, columns in enumerate(rows.input_columns):
        try:
            value = parse_label_cell(columns.get(name)) or ""
        except ValueError as error:
            raise InputError(f"{rows.format_location(index)}: column {name!r} {error}.") from None
        for group in [value] if isinstance(value, str) else set(value):
            groups[group].append(index)
    if len(groups) > MAX_GROUPS:
        raise InputError(f"{argument} has {len(groups):,} distinct values, over the limit of {MAX_GROUPS:,}.")
    return {group: rows.select(groups[group]) for group in sort_class_names(groups)}
