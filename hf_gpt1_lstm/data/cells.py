"""Parsers of one cell: a text, a list of texts, an image, a label or a number. The caller adds an error's location."""

import ast
import json
import math
import os
import re
import unicodedata
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

from hf_gpt1_lstm.utils.messages import format_argument, format_values

NUMBER_PATTERN = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
# Beside an ungrouped number such as 12.5 or 987, the comma in 1,250 may be a thousands separator.
GROUPED_NUMBER, UNGROUPED_NUMBER = re.compile(r"-?[1-9]\d{0,2},\d{3}"), re.compile(r"-?(\d{3}|\d*\.\d+)")
INTEGRAL_DECIMAL = re.compile(r"([+-]?\d+)[.,]0+", re.ASCII)
SCIENTIFIC_NOTATION = re.compile(r"-?\d([.,]\d+)?[eE]\+0\d", re.ASCII)  # as NumPy and spreadsheets write integers
STRING_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
STRING_LIST_PATTERN = re.compile(rf"\[(?:[\s,]|{STRING_LITERAL.pattern})*+\]")
FORMULA_ERROR = re.compile(r"#(N/A|DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)")
MAX_NESTING_DEPTH = 100
DEPTH_CHANGES = dict.fromkeys(b"[{", 1) | dict.fromkeys(b"]}", -1)
NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))


class UnevaluatedFormula(str):
    """A workbook cell that has a formula and no saved value."""

    __slots__ = ()


class NumberText(str):
    """A JSON number as it was written, since 1e3 and 1.10 may be text."""

    __slots__ = ()


class DecimalLabel(str):
    """The label 3, with the `text` 3,0 that it was read from, which may instead be a list of two labels."""

    text: str


def restore_numbers(value: Any) -> Any:
    """`value` with each `NumberText` as a number, or as a string if it overflows a float."""
    if isinstance(value, NumberText):
        return json.loads(value) if math.isfinite(float(value)) else str(value)
    if isinstance(value, dict):
        return {key: restore_numbers(item) for key, item in value.items()}
    return list(map(restore_numbers, value)) if isinstance(value, list) else value


def is_nested_too_deeply(text: str) -> bool:
    """Whether JSON `text` exceeds `MAX_NESTING_DEPTH`. The parser's own limit depends on the stack size."""
    if text.count("[") + text.count("{") <= MAX_NESTING_DEPTH:
        return False
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = b"".join(unescaped.translate(None, NON_STRUCTURAL_BYTES).replace(b'""', b"").split(b'"')[::2])
    return max(accumulate(map(DEPTH_CHANGES.__getitem__, brackets)), default=0) > MAX_NESTING_DEPTH


def parse_number(text: str) -> float | None:
    """The finite number that `text` spells, with a decimal point or comma."""
    text = text.replace("−", "-")
    value = float(text.replace(",", ".")) if NUMBER_PATTERN.fullmatch(text) else math.inf
    return value if math.isfinite(value) else None


def parse_text(value: Any) -> str:
    if isinstance(value, str):
        if type(value) is UnevaluatedFormula:
            raise ValueError(
                f"holds the formula {format_values([value])} without a saved value. "
                "Open the workbook in a spreadsheet program and save it, or replace formulas with values"
            )
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError as error:
                raise ValueError(f"holds an unpaired surrogate, {value[error.start]!a}. Remove it") from None
        return str(value)
    if hasattr(value, "tolist"):  # NumPy
        return parse_text(value.tolist())
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | tuple) and not any(isinstance(item, list | tuple) for item in value):
        return " ".join(filter(None, map(parse_text, value)))
    if isinstance(value, Mapping | list | tuple | bytes):
        raise ValueError(f"holds a nested or binary value ({type(value).__name__}). Select a text column")
    return str(value)


def parse_text_list(values: list[Any]) -> list[str]:
    """Several cells as a list, or the list that one cell holds."""
    if len(values) > 1:
        texts = list(map(parse_text, values))
        while texts and not texts[-1].strip():
            texts.pop()
        return texts
    if (items := _parse_items(values[0])) is None:
        raise ValueError(
            f'holds {format_values(values)}, not a list. Write it as ["first", "second"], '
            f"or name several columns with {format_argument('columns', {'FIELD': 'NAME,NAME'})}"
        )
    return list(map(parse_text, items))


def parse_references(values: list[Any]) -> list[str]:
    """The texts in cells that each hold one or a list. A text may itself start with a bracket."""
    texts: list[str] = []
    for value in values:
        items = _parse_items(value)
        texts += map(parse_text, [value] if items is None else items)
    return [" ".join(text.split()) for text in texts if text.strip()]


def is_stored_image(value: Any) -> bool:
    """Whether `value` is an image as `datasets` stores it: the file's bytes, its path, or both."""
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def parse_image(value: Any) -> Any:
    """A path as text, a file's bytes or a PIL image."""
    if is_stored_image(value):
        value = value["bytes"] or value["path"]
    if isinstance(value, bytes) or hasattr(value, "getbands"):
        return value
    if isinstance(value, list | tuple) or getattr(value, "ndim", None):
        raise ValueError("holds a list or an array. Give one image per row: a path, a file's bytes or a PIL image")
    return parse_text(os.fspath(value) if isinstance(value, os.PathLike) else value).strip()


def _parse_items(value: Any) -> list[Any] | tuple[Any, ...] | None:
    """The list that a cell holds or spells as a literal, or None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    items = parse_list_literal(value.strip()) if isinstance(value, str) else value
    return items if isinstance(items, list | tuple) else None


def parse_list_literal(text: str) -> Any:
    if not text.startswith(("[", "(")) or is_nested_too_deeply(text):
        return None
    try:
        try:
            return json.loads(text, parse_int=str, parse_float=str)
        except ValueError:
            # NumPy prints ['a' 'b'], which Python would read as the one string 'ab'.
            if STRING_LIST_PATTERN.fullmatch(text):
                return [ast.literal_eval(item) for item in STRING_LITERAL.findall(text)]
            return ast.literal_eval(text)
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return None


def parse_label(value: Any) -> str | None:
    if isinstance(value, list | tuple) and len(value) > 1:
        raise ValueError(f"holds several labels, {format_values(value)}. Give each row one")
    text = unicodedata.normalize("NFC", parse_text(value).strip())
    if SCIENTIFIC_NOTATION.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    match = INTEGRAL_DECIMAL.fullmatch(text)
    return match[1] if match else text or None


def parse_label_cell(value: Any) -> str | tuple[str, ...] | None:
    """A label, or a tuple for a cell that holds a list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set | frozenset):
        items = value if isinstance(value, list | tuple) else sorted(value, key=str)
        return tuple(filter(None, map(parse_label, items)))
    if (label := parse_label(value)) and isinstance(value, str) and "," in value and "," not in label:
        label = DecimalLabel(label)
        label.text = value.strip()
    return label


def get_class_name(value: Any, names: list[str]) -> Any:
    """A ClassLabel's id as its name. -1 is the Hub's marker for a hidden label."""
    if isinstance(value, list):
        return [get_class_name(item, names) for item in value]
    if value is None or value == -1:
        return None
    if not isinstance(value, int):  # a transform has already converted it
        return value
    if not 0 <= value < len(names):
        raise ValueError(f"holds the class id {value}, but there are {len(names)} classes. Correct it")
    return names[value]


# For each `FieldSpec.value_type`, the parser of a field's cells.
FIELD_PARSERS: dict[str, Callable[[list[Any]], Any]] = {
    "text": lambda cells: " ".join(filter(None, map(parse_text, cells))),
    "cells": list,
    "texts": parse_text_list,
    "references": parse_references,
    "label": lambda cells: parse_label_cell(cells[0]),
    "image": lambda cells: parse_image(cells[0]),
}
