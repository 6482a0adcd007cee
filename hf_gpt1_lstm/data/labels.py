"""Inference and encoding of class labels, with checks for missing values, label lists and variant spellings."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from hf_gpt1_lstm.data.cells import FORMULA_ERROR, GROUPED_NUMBER, UNGROUPED_NUMBER, parse_number
from hf_gpt1_lstm.data.readers.rows import Rows
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.messages import format_argument, format_count, format_setting, format_values

SINGLE_LABEL, REGRESSION = "single_label_classification", "regression"
MULTI_LABEL = "multi_label_classification"
# What R, pandas, SQL and spreadsheets write for no value. "none", "unknown" and "Na" are usually classes.
MISSING_VALUE = re.compile(r"NA|na|None|NaT|\\N|(?i:n/a|n\.a\.?|<na>|-?nan|\(?null\)?|nil|undefined|\((blank|empty)\))")
MISSING_SYMBOL = re.compile(r"[-?._–—]+")
LIST_LITERAL = re.compile(r"""(c?\(|[\[{])\s*(['"].*['"],?|[^,]*,.*|[\d\s]*)\s*[\])}]""")
LIST_SEPARATOR = re.compile(r"[;|，；、\n]|,(?!\d{3})")
UNSPACED_SEPARATOR = re.compile(r"\S(?:[;|]|,(?!\d{3}))\S")
ANY_SEPARATOR = re.compile(r"[,;|，；、/+&#\s]+")
TRUTH_VALUES = dict.fromkeys(["1", "true", "yes", "y"], "true") | dict.fromkeys(["0", "false", "no", "n"], "false")
SKIP_REMEDY = "Correct it, or empty the cell to skip the row."
MAX_CLASSES = 10_000


def normalize_label(label: str) -> str:
    """Without differences of Unicode form, case, quotes, a leading + or 0, a final period and the word separator."""
    label = "".join(character for character in label if unicodedata.category(character) != "Cf")  # invisible
    label = re.sub(r"""^(['"])(\w.*)\1$""", r"\2", unicodedata.normalize("NFKC", label).casefold())
    label = re.sub(r"^\+?0*(?=\d+$)|(?<=\w)\.+$", "", label)
    return re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", "-", label)


def match_labels(labels: Iterable[str], names: Sequence[str]) -> dict[str, str]:
    """Map each label that spells one of `names` to that name. An exact match has priority."""
    exact, normalized = set(names), {normalize_label(name): name for name in names}
    matches = {label: label if label in exact else normalized.get(normalize_label(label)) for label in set(labels)}
    return {label: name for label, name in matches.items() if name is not None}


def reject_label(rows: Rows, field_name: str, label: str, problem: str, can_keep: bool = True) -> NoReturn:
    """Raise an `InputError` that names the first cells of `field_name` that hold `label`."""
    cells = enumerate(rows.values[field_name])
    first, *others = (index for index, cell in cells if (label in cell if isinstance(cell, list) else label == cell))
    location, value = rows.format_location(first), format_values([label])
    subject = f"The sentence at {location} has the tag" if field_name == "tags" else f"{location} has the label"
    message = f"{subject} {value}, {problem}"
    if can_keep:
        is_list = field_name == "label" and isinstance(rows.values[field_name][first], list)
        setting = format_setting("problem_type", MULTI_LABEL if is_list else SINGLE_LABEL)
        message += f" To keep every label as a class, set {setting}."
    if others:
        locations = "; ".join(map(rows.format_location, others[:3]))
        message += f" It is also in {format_count(len(others), 'other rows')}: {locations}."
    raise InputError(message)


def check_missing_values(rows: Rows, field_name: str, labels: Collection[str], known: Collection[str]) -> None:
    has_symbols = field_name == "tags" or "+" in labels  # part-of-speech tags, and the classes + and -
    has_numbers = any(parse_number(label) is not None for label in {*labels, *known} - {"-1"})
    has_upper_case = any(label.isupper() for label in {*labels, *known} - {"NONE"})
    for label in labels:
        is_marker = (label == "-1" and not has_numbers) or (label == "NONE" and not has_upper_case)
        if is_marker or MISSING_VALUE.fullmatch(label) or (not has_symbols and MISSING_SYMBOL.fullmatch(label)):
            remedy = "Correct it" if field_name == "tags" else "Empty the cell to skip the row"
            reject_label(rows, field_name, label, f"which may be a missing value. {remedy}, or rename the class.")


def check_single_labels(rows: Rows, field_name: str, labels: Collection[str], known: Collection[str]) -> None:
    """Reject label lists. "Food, drink" is one class unless one of its parts occurs in another label."""

    def split_label(label: str, separator: re.Pattern[str]) -> set[str]:
        return {normalize_label(part.strip()) for part in separator.split(label)} - {""}

    whole_labels = set(map(normalize_label, [*known, *labels]))
    part_counts = Counter(part for label in labels for part in split_label(label, LIST_SEPARATOR))
    for label in labels:
        parts, words = split_label(label, LIST_SEPARATOR), split_label(label, ANY_SEPARATOR)
        has_shared_parts = not whole_labels.isdisjoint(parts) or any(part_counts[part] > 1 for part in parts)
        is_list = len(parts) > 1 and (has_shared_parts or UNSPACED_SEPARATOR.search(label))
        is_combination = len(words) > 1 and words <= whole_labels
        # "Case=Nom|Number=Sing" is one morphological tag.
        if LIST_LITERAL.fullmatch(label) or ("=" not in label and (is_list or is_combination)):
            problem = "which may be several labels. Give one, or rename the class."
            if field_name == "label":
                problem += f" To split such cells, set {format_setting('problem_type', MULTI_LABEL)}."
            reject_label(rows, field_name, label, problem)


def check_spellings(
    rows: Rows,
    field_name: str,
    labels: Iterable[str],
    known: Iterable[str],
    get_name: Callable[[str], str] = str,
    can_keep: bool = True,
) -> None:
    """Reject the rarer of two labels whose `get_name` is equal only after `normalize_label`."""
    cells = rows.values[field_name]
    counts = Counter(label for cell in cells for label in (cell if isinstance(cell, list) else [cell]))
    spellings = {normalize_label(get_name(label)): label for label in known}
    for label in sorted(labels, key=lambda label: -counts[label]):
        other = spellings.setdefault(normalize_label(get_name(label)), label)
        if get_name(other) != get_name(label):
            problem = f"and another is {other!r}. Use one spelling, or rename one if they are two classes."
            reject_label(rows, field_name, label, problem, can_keep)


@dataclass(frozen=True)
class LabelEncoder:
    names: tuple[str, ...] | None  # None for regression

    def extends(self, other: LabelEncoder) -> bool:
        """Whether `other`'s outputs keep their indices and their meaning."""
        return self.names[: len(other.names)] == other.names if self.names and other.names else self == other

    def encode(self, rows: Rows) -> list[int] | list[float]:
        labels = get_required_labels(rows)
        if self.names is None:
            _check_thousands_separator(rows, labels)
            return [_parse_score(rows, label) for label in labels]
        # A spreadsheet turns "true" into "TRUE".
        ids = {name: index for index, name in enumerate(self.names)}
        ids |= {label: ids[name] for label, name in match_labels(labels, self.names).items()}
        encoded = [ids.get(label, -1) for label in labels]
        if -1 in encoded:
            index = encoded.index(-1)
            remedy = "Correct or remove the row, or train on data that has this label."
            if labels[index].isdecimal() and all(parse_number(name) is None for name in self.names):
                remedy = "Datasets number their classes differently, so write the names instead of the numbers."
            raise InputError(
                f"{rows.format_location(index)} has the label {format_values([labels[index]])}, but the model's "
                f"labels are {format_values(self.names)}. {remedy}"
            )
        return encoded


def format_column(field_name: str) -> str:
    return format_argument("columns", {field_name: "NAME"})


def drop_unlabeled_rows(rows: Rows) -> Rows:
    indices = [index for index, label in enumerate(rows.values["label"]) if label is not None]
    if not indices:
        raise InputError(
            f"{rows.name} has no labeled row: all are empty or -1, as in a test set with hidden labels. "
            f"Use another split, or select the labels with {format_column('label')}."
        )
    for name, column in rows.values.items():
        if name != "label" and len(column) > 1 and not any(column):
            raise InputError(f"{rows.name} has no {name} in any row. Select a column with {format_column(name)}.")
    rows.warn_affected((label is None for label in rows.values["label"]), "have no label, and were skipped")
    return rows.select(indices) if len(indices) < len(rows) else rows


def infer_labels(
    rows: Rows,
    problem_type: str | None,
    *,
    may_be_scores: bool,
    trained: LabelEncoder | None = None,
    is_checked: bool = False,
) -> LabelEncoder:
    """The classes of `rows`, after those of the `trained` head.

    With `is_checked`, the labels were validated when the run started.
    """
    if problem_type not in (None, SINGLE_LABEL, REGRESSION):
        raise InputError(
            f"problem_type is {problem_type!r}, but must be {SINGLE_LABEL}, {MULTI_LABEL} or {REGRESSION}."
        )
    rows = drop_unlabeled_rows(rows)
    labels = list(dict.fromkeys(rows.values["label"]))
    numbers = {label: value for label in labels if (value := parse_number(label)) is not None}
    is_literal = problem_type == SINGLE_LABEL or is_checked
    known, new = extend_labels(trained.names if trained else None, rows.label_names or labels, is_literal)
    if problem_type is None and known and not new:
        return LabelEncoder(known)
    are_scores = len(numbers) == len(labels) and set(labels) != {"0", "1"} and not rows.label_names
    if problem_type is None and trained == LabelEncoder(None) and are_scores:
        problem_type = REGRESSION
    if len(labels) == 1 and not known:
        raise InputError(
            f"Every row of {rows.name} has the label {format_values(labels)}, so there is nothing to learn. "
            f"Add rows with other labels, or select another column with {format_column('label')}."
        )
    _check_total_row(rows)
    if problem_type is None and (error_label := next(filter(FORMULA_ERROR.fullmatch, labels), None)):
        reject_label(rows, "label", error_label, f"which is a formula error. {SKIP_REMEDY}")
    if problem_type is None and not rows.label_names:
        problem_type = _infer_problem_type(rows, numbers, may_be_scores)
    if problem_type == REGRESSION:
        LabelEncoder(None).encode(rows)  # raises at the first non-numeric label
        return LabelEncoder(None)

    if len(known) + len(new) > MAX_CLASSES:
        raise InputError(
            f"{rows.name} has {len(known) + len(new):,} distinct labels ({format_values(new, 3)}), over the limit of "
            f"{MAX_CLASSES:,}. Check that {format_column('label')} names the column of classes."
        )
    if rows.label_names:
        return LabelEncoder((*known, *new))
    if not is_literal:
        check_missing_values(rows, "label", new, known)
        check_single_labels(rows, "label", new, known)
    if not is_checked:  # unlike "a" and "A", two spellings of a word are never two classes
        words = [label for label in new if len(label) > 1 and label not in numbers]
        check_spellings(rows, "label", words, known, can_keep=False)
    if not is_literal:
        check_spellings(rows, "label", new, known)
        _check_truth_values(rows, new, known)
    return LabelEncoder((*known, *extend_labels(known, sort_class_names(labels), is_literal)[1]))


def sort_class_names(names: Collection[str]) -> list[str]:
    numbers = {name: value for name in names if (value := parse_number(name)) is not None}
    return sorted(names, key=numbers.__getitem__) if len(numbers) == len(names) else sorted(names)


def extend_labels(
    trained: Sequence[str] | None, labels: Sequence[str], is_literal: bool
) -> tuple[tuple[str, ...], list[str]]:
    """Return the `trained` classes, and the `labels` that are not among them."""
    known = tuple(trained or ())
    matches = known if is_literal else match_labels(labels, known)
    return known, [label for label in labels if label not in matches]


def _infer_problem_type(rows: Rows, numbers: dict[str, float], may_be_scores: bool) -> str:
    non_numeric = [label for label in rows.values["label"] if label not in numbers]
    if (non_numeric and len(numbers) < 2) or 4 * len(non_numeric) > len(rows):
        return SINGLE_LABEL
    has_fractions = not all(value.is_integer() for value in numbers.values())
    if has_fractions and may_be_scores:
        return REGRESSION
    if non_numeric:  # such as n/a or #DIV/0!
        reject_label(rows, "label", non_numeric[0], f"among numbers. {SKIP_REMEDY}")
    if has_fractions or (may_be_scores and len(numbers) > 2):
        has_commas = any("," in label for label in numbers)
        list_remedy = f" If they are lists, set {format_setting('problem_type', MULTI_LABEL)}." * has_commas
        raise InputError(
            f"The labels of {rows.name} ({format_values(sorted(numbers, key=numbers.__getitem__), 8)}) may be "
            f"scores or classes. Specify which with {format_setting('problem_type', REGRESSION)} "
            f"or {format_setting('problem_type', SINGLE_LABEL)}.{list_remedy}"
        )
    return SINGLE_LABEL


def _check_truth_values(rows: Rows, new: Sequence[str], known: Sequence[str]) -> None:
    """Reject a second spelling of true or false, such as `Y` beside `yes` and `no`."""
    values = {label: TRUTH_VALUES.get(normalize_label(label)) for label in [*known, *new]}
    if {"true", "false"} <= set(values.values()):
        for label in filter(values.get, new):
            if (other := next(name for name in values if values[name] == values[label])) != label:
                reject_label(rows, "label", label, f"and another is {other!r}. Use one spelling for each class.")


def _check_total_row(rows: Rows) -> None:
    """Reject a last row that holds the column's sum, which would become a class or an outlier."""
    *others, last = (parse_number(label) or 0.0 for label in rows.values["label"])
    texts = [column[-1] for field_name, column in rows.values.items() if field_name != "label"]
    has_total_text = any(str(text).casefold().rstrip(":") in ("", "total", "sum") for text in texts)
    if has_total_text and last > max(others, default=last) and math.isclose(last, sum(others), rel_tol=1e-3):
        raise InputError(f"{rows.format_location(len(others))} holds the sum of the labels above it. Remove that row.")


def _check_thousands_separator(rows: Rows, labels: list[str]) -> None:
    label = next(filter(GROUPED_NUMBER.fullmatch, labels), None)
    if label and any(map(UNGROUPED_NUMBER.fullmatch, labels)):
        problem = "whose comma may mark decimals or thousands. Write the scores with a decimal point and no commas."
        reject_label(rows, "label", label, problem, can_keep=False)


def get_required_labels(rows: Rows) -> list[str]:
    labels = rows.values["label"]
    if None in labels:
        raise InputError(f"{rows.format_location(labels.index(None))} has no label. Give it one or remove the row.")
    return labels


def _parse_score(rows: Rows, label: str) -> float:
    if (value := parse_number(label)) is None:
        reject_label(rows, "label", label, f"but scores must be numbers. {SKIP_REMEDY}", can_keep=False)
    return value
