"""Documents: consecutive rows, such as the regions of a sentence or the words of a story, that are read as one text."""

import logging
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import regex

from hf_gpt1_lstm.data.cells import INTEGRAL_DECIMAL, parse_text
from hf_gpt1_lstm.data.columns import normalize_name
from hf_gpt1_lstm.data.sources import TextRow
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.tokenization.words import get_separator
from hf_gpt1_lstm.utils.messages import format_argument, format_values

logger = logging.getLogger(__name__)

type Key = tuple[str, ...]  # a row's values in the document columns

# What is written without a space before it: closing punctuation on its own, and an English clitic.
_ATTACHED_START = regex.compile(r"""[,.;:!?%…\p{Pe}\p{Pf}]+["']*(?!\S)|(['’](s|d|m|re|ll|ve)|n['’]t)\b""")
_OPENING_BRACKET = regex.compile(r"\p{Ps}")


class Document(NamedTuple):
    text: str  # the context, and then the rows
    context: str
    rows: Sequence[TextRow]
    offsets: Sequence[int]  # for each row, the index in `text` that corresponds to index 0 of its text


def join_rows(context: str, rows: Sequence[TextRow], is_tokenized: bool) -> Document:
    """Whitespace around a row's text is ignored, as it is in a CSV cell. A blank row adds nothing."""
    parts, offsets, length = [context], [], len(context)
    for row in rows:
        if text := row.text.strip():
            is_attached = _ATTACHED_START.match(text) or _OPENING_BRACKET.match(parts[-1][-1:])
            separator = "" if is_attached and not is_tokenized else get_separator(parts[-1], text, is_tokenized)
            parts.append(separator + text)
            length += len(parts[-1])
        offsets.append(length - len(row.text.rstrip()))
    return Document("".join(parts), context, rows, offsets)


def group_documents(rows: Iterable[TextRow], column_names: Sequence[str]) -> Iterator[list[TextRow]]:
    """Yield each run of rows with equal values in the columns. The first row's context is the document's."""
    first_locations: dict[Key, str] = {}
    keys_by_folded_key: dict[Key, Key] = {}
    document: list[TextRow] = []
    document_key: Key = ()
    has_warned = False
    for row in rows:
        key = tuple(_get_key_cell(row, name) for name in column_names)
        if key != document_key:
            # A merged cell, or a value that is written only once, leaves the cells below it blank.
            if all(not value or document_key[index : index + 1] == (value,) for index, value in enumerate(key)):
                raise InputError(
                    f"{row.format_location()}: column {column_names[key.index('')]!r} is blank, so the row's document "
                    "is ambiguous. Fill it in every row."
                )
            if key in first_locations:
                raise InputError(
                    f"{row.format_location()}: the document with {_format_key(column_names, key)} began at "
                    f"{first_locations[key]}, but its rows are not contiguous. Sort the rows by document and position, "
                    f"or add a column to {format_argument('document_columns')}."
                )
            # Not an error: conditions may be named "Ab" and "aB", and sentences may differ only in their final period.
            similar_key = keys_by_folded_key.setdefault(tuple(value.casefold().rstrip(".") for value in key), key)
            if similar_key != key and not has_warned:
                has_warned = True
                logger.warning(
                    f"{row.format_location()} starts a new document, although {_format_key(column_names, key)} differs "
                    f"from {_format_key(column_names, similar_key)} of {first_locations[similar_key]} only in case or "
                    "a final period. If they are one document, spell them alike."
                )
            if document:
                yield _validate_regions(document)
            document, document_key, first_locations[key] = [], key, row.format_location()
        elif row.context and row.context != document[0].context:
            raise InputError(
                f"{row.format_location()}: the context differs from that of the document's first row. Give a "
                "document one context or, if the column 'context' holds labels, rename it."
            )
        document.append(row)
    if document:
        yield _validate_regions(document)


def _validate_regions(rows: list[TextRow]) -> list[TextRow]:
    """Raise `InputError` if each row's text is the whole sentence, and another column has its regions."""
    first, text = rows[0], "".join(rows[0].text.split())
    if len(rows) > 1 and text and all(row.text == first.text for row in rows):
        for name in first.columns:
            if "".join("".join(str(row.columns.get(name) or "").split()) for row in rows) == text:
                raise InputError(
                    f"{first.format_location()}: every row of this document has the same text, whose parts are in "
                    f"column {name!r}. To score those, set {format_argument('columns', {'text': name})}."
                )
    return rows


def _format_key(column_names: Sequence[str], key: Key) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in zip(column_names, key, strict=True))


def _get_key_cell(row: TextRow, name: str) -> str:
    try:
        value = unicodedata.normalize("NFKC", parse_text(_find_cell(row.columns, name))).strip()
    except ValueError as error:
        raise InputError(f"{row.format_location()}: the document column {name!r} {error}.") from None
    return match[1] if (match := INTEGRAL_DECIMAL.fullmatch(value)) else value  # item 1.0 is item 1


def _find_cell(columns: dict[str, Any], name: str) -> Any:
    if name in columns:
        return columns[name]
    for position, (column, value) in enumerate(columns.items(), 1):
        if normalize_name(name) in (normalize_name(str(column)), str(position)):
            return value
    raise ValueError(f"is missing. The row's columns are: {format_values(list(columns)) or 'none'}")
