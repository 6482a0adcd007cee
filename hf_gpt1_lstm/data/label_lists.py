"""Multi-label data: label cells that hold lists, list literals, multi-hot vectors or delimited names."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain

from hf_gpt1_lstm.data import labels
from hf_gpt1_lstm.data.cells import DecimalLabel, parse_label_cell, parse_list_literal, parse_number
from hf_gpt1_lstm.data.labels import MULTI_LABEL, LabelEncoder
from hf_gpt1_lstm.data.readers.rows import Rows
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.messages import format_count, format_setting, format_values

# The first that a column contains is its delimiter, so `Food, drink|Travel` has two labels.
DELIMITERS = [re.compile(pattern) for pattern in (r"[\r\n]+", "[|｜]", "[;；]", "、", "[,，]")]
# These also occur in ordinary class names, so they need `problem_type`, and a cell that joins two other cells.
WEAK_DELIMITERS = [re.compile(pattern) for pattern in ("/", r"\+", r"\s+")]
BRACKETED = re.compile(r"\[(.*)\]|c?\((.*)\)|\{(.*)\}|set\(\)|character\(0\)", re.DOTALL)
MIN_LIST_FRACTION = 0.05  # rarer delimited cells may be mistakes in a column of single labels
INDICATORS = {"0": False, "1": True, "False": False, "True": True}

type Cell = str | tuple[str, ...] | None


def has_label_lists(rows: Rows) -> bool:
    return any(isinstance(cell, list) for cell in rows.values["label"])


def list_row_classes(rows: Rows) -> list[list[str]]:
    return [cell if isinstance(cell, list) else [cell] for cell in rows.values["label"]]


def list_class_names(rows: Rows) -> list[str]:
    return rows.label_names or labels.sort_class_names(dict.fromkeys(chain.from_iterable(list_row_classes(rows))))


def parse_label_lists(rows: Rows, problem_type: str | None, known: Sequence[str] = ()) -> Rows:
    """`rows` with a list in every label cell if the data is multi-label, and otherwise with one label in each.

    Without `problem_type`, the cells decide. A cell that spells one of the `known` classes is never split.
    """
    cells: list[Cell] = rows.values["label"]
    if problem_type == MULTI_LABEL or not all(
        parse_number(cell) is not None for cell in cells if isinstance(cell, str)
    ):
        raw_cells = [cell.text if isinstance(cell, DecimalLabel) else cell for cell in cells]
    else:
        raw_cells = cells
    texts = {cell for cell in raw_cells if isinstance(cell, str)}
    texts -= labels.match_labels(texts, known).keys()
    may_be_lists = problem_type in (None, MULTI_LABEL)
    if (may_be_lists or known) and _are_list_literals(texts, problem_type):
        literals = {text: _parse_literal(text) for text in texts if BRACKETED.fullmatch(text)}
        cells = [literals.get(cell, cell) if isinstance(cell, str) else cell for cell in raw_cells]
    if may_be_lists and any(isinstance(cell, tuple) for cell in cells):
        cells = _decode_indicators(cells, known)
        if problem_type or any(isinstance(cell, tuple) and len(cell) != 1 for cell in cells):
            return _replace_labels(rows, [(cell,) if isinstance(cell, str) else cell for cell in cells])
    elif may_be_lists and any(cells):
        parts = _split_cells(texts, known, is_required=problem_type is not None)
        lists = [parts.get(cell, (cell,)) if isinstance(cell, str) else () for cell in raw_cells]
        if problem_type or _are_delimited_lists(lists):
            rows.warn_affected((cell is None for cell in cells), "have an empty label cell, so no label applies")
            return _replace_labels(rows, lists)
    for index, cell in enumerate(cells):
        if isinstance(cell, tuple) and len(cell) > 1:
            raise InputError(
                f"{rows.format_location(index)} holds several labels, {format_values(cell)}, but the model predicts "
                f"one. Give each row one, or train a classifier with {format_setting('problem_type', MULTI_LABEL)}."
            )
    return _replace_labels(rows, [next(iter(cell), None) if isinstance(cell, tuple) else cell for cell in cells])


def _replace_labels(rows: Rows, cells: Sequence[Cell]) -> Rows:
    column = [list(dict.fromkeys(cell)) if isinstance(cell, tuple) else cell for cell in cells]
    return replace(rows, values=rows.values | {"label": column})


def _are_list_literals(texts: Collection[str], problem_type: str | None) -> bool:
    """`[spam]` beside `[ham]`, and the interval `(0, 5]`, are class names."""
    if problem_type == MULTI_LABEL:
        return any(map(BRACKETED.fullmatch, texts))
    return all(map(BRACKETED.fullmatch, texts)) and any(map(labels.LIST_LITERAL.fullmatch, texts))


def _parse_literal(text: str) -> tuple[str, ...]:
    """A list as JSON, Python, NumPy, R or PostgreSQL writes it."""
    match = BRACKETED.fullmatch(text)
    content = "".join(match.groups("")) if match else text
    if (items := parse_list_literal(f"[{content}]")) is None:
        is_array = all(parse_number(item) is not None for item in content.split())
        items = content.split() if is_array else [item.strip().strip("'\"“”‘’") for item in content.split(",")]
    try:
        return _parse_names(items)
    except ValueError:  # a nested value
        return (text,)


def _parse_names(items: Sequence[object]) -> tuple[str, ...]:
    return tuple(parse_label_cell(list(items)) or ())


def _decode_indicators(cells: list[Cell], known: Sequence[str]) -> list[Cell]:
    """Multi-hot vectors, which `Trainer` takes, as the names of `known` or else as indices."""
    vectors = [cell for cell in cells if cell is not None]
    length = len(vectors[0])
    is_vector = (isinstance(cell, tuple) and len(cell) == length and set(cell) <= INDICATORS.keys() for cell in vectors)
    if length < 2 or not all(is_vector) or (length == 2 and len(known) > 2):
        return cells
    names = known if len(known) == length else list(map(str, range(length)))
    return [cell and tuple(name for name, item in zip(names, cell, strict=True) if INDICATORS[item]) for cell in cells]


def _split_cells(texts: set[str], known: Sequence[str], is_required: bool) -> dict[str, tuple[str, ...]]:
    def split_text(text: str, delimiter: re.Pattern[str]) -> tuple[str, ...]:
        return _parse_names(delimiter.split(text))

    def is_combination(text: str, delimiter: re.Pattern[str], names: set[str]) -> bool:
        return bool(delimiter.search(text)) and names.issuperset(split_text(text, delimiter))

    delimiters = [delimiter for delimiter in DELIMITERS if any(map(delimiter.search, texts))]
    if is_required and not delimiters:
        names = {*texts, *known}
        delimiters = [weak for weak in WEAK_DELIMITERS if any(is_combination(text, weak, names) for text in texts)]
    if not delimiters:
        return {}
    parts = {text: split_text(text, delimiters[0]) for text in texts}
    # In a column with mixed delimiters, a later one splits a part only into names that occur elsewhere.
    for delimiter in delimiters[1:]:
        names = {*known, *chain.from_iterable(parts.values())}
        pieces = {
            name: split_text(name, delimiter) for name in names - {*known} if is_combination(name, delimiter, names)
        }
        parts = {text: tuple(chain(*(pieces.get(part, (part,)) for part in old))) for text, old in parts.items()}
    return parts


def _are_delimited_lists(lists: list[tuple[str, ...]]) -> bool:
    """Whether the parts combine freely: there are more distinct combinations than parts.

    That is false for a hierarchy such as `billing, refund`, in which each class adds a part. Decimal numbers are no
    lists either. `check_single_labels` reports the cells that remain ambiguous.
    """
    list_count = sum(len(names) > 1 for names in lists)
    combinations = set(map(frozenset, filter(None, lists)))
    are_numbers = all(parse_number(",".join(names)) is not None for names in set(lists) if names)
    is_frequent = list_count >= max(2, MIN_LIST_FRACTION * len(lists))
    return is_frequent and not are_numbers and len(combinations) > len(set(chain.from_iterable(combinations)))


def infer_list_classes(rows: Rows, problem_type: str | None, trained: Sequence[str] | None) -> tuple[str, ...]:
    """The classes of multi-label `rows`, after those of the `trained` head."""
    known, new = labels.extend_labels(trained, list_class_names(rows), is_literal=False)
    if not 2 <= (class_count := len(known) + len(new)) <= labels.MAX_CLASSES:
        raise InputError(
            f"The lists of {rows.name} have {format_count(class_count, 'distinct labels')} ({format_values(new, 3)}), "
            f"but multi-label classification takes 2 to {labels.MAX_CLASSES:,}. Check that "
            f"{labels.format_column('label')} names the right column. For one class, label the rows yes or no."
        )
    if not rows.label_names:
        if problem_type is None:
            labels.check_missing_values(rows, "label", new, known)
        labels.check_spellings(rows, "label", new, known, can_keep=False)
    return (*known, *new)


def encode_label_lists(rows: Rows, names: tuple[str, ...]) -> list[list[int]]:
    """A multi-hot vector for each row."""
    cells = rows.values["label"]
    row_indices = [index for index, cell in enumerate(cells) for _ in cell]
    flattened = replace(rows.select(row_indices), values={"label": list(chain.from_iterable(cells))})
    vectors = [[0] * len(names) for _ in cells]
    for index, class_id in zip(row_indices, LabelEncoder(names).encode(flattened), strict=True):
        vectors[index][int(class_id)] = 1
    return vectors
