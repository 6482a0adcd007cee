"""The details of an evaluation report as tables of text, for the terminal and the model card."""

from collections.abc import Iterator, Mapping
from typing import Any

MAX_CLASS_ROWS, MAX_MATRIX_COLUMNS, MAX_CONFUSION_ROWS = 100, 10, 10
DETAIL_KEYS = ("row_count", "confidence_intervals", "majority_baseline", "per_class", "confusion_matrix", "groups")

type Table = tuple[str, list[list[str]]]  # a title, and the rows after a header


def split_report(report: Mapping[str, Any]) -> tuple[dict[str, float], dict[str, Any]]:
    """The metrics, and the details."""
    details = {name: value for name, value in report.items() if name in DETAIL_KEYS}
    return {name: value for name, value in report.items() if name not in details}, details


def format_interval(details: Mapping[str, Any], metric_name: str) -> str:
    """The suffix of a metric's value. Empty if the metric has no interval."""
    interval = details.get("confidence_intervals", {}).get(metric_name)
    return " (95% CI {:.3f} to {:.3f})".format(*interval) if interval else ""


def iter_tables(details: Mapping[str, Any]) -> Iterator[Table]:
    """The cells hold users' class names, which the caller escapes."""
    if baseline := dict(details.get("majority_baseline", {})):
        prediction = baseline.pop("prediction")
        name = prediction if isinstance(prediction, str) else ", ".join(prediction) or "(no label)"
        yield _build_table("Majority-class baseline", "always predicting", {name: baseline})
    if classes := details.get("per_class"):
        listed = set(sorted(classes, key=lambda name: -classes[name]["support"])[:MAX_CLASS_ROWS])
        title = (
            "Classes" if len(listed) == len(classes) else f"The {len(listed)} most frequent of {len(classes):,} classes"
        )
        yield _build_table(title, "class", {name: values for name, values in classes.items() if name in listed})
        if (matrix := details.get("confusion_matrix")) and isinstance(matrix[0][0], int):
            yield from _iter_confusion_tables(list(classes), matrix)
    if groups := details.get("groups"):
        yield _build_table("Groups", "group", {name: _summarize_group(report) for name, report in groups.items()})


def _summarize_group(report: Mapping[str, Any]) -> dict[str, Any]:
    """Only the first metric has its interval, or a row would not fit a terminal."""
    metrics, details = split_report(report)
    name, value = next(iter(metrics.items()))
    return {"rows": details["row_count"], **metrics, name: f"{value:.4f}{format_interval(details, name)}"}


def _build_table(title: str, corner: str, rows: Mapping[str, Mapping[str, Any]]) -> Table:
    cells = [
        [name, *(f"{value:.4f}" if isinstance(value, float) else str(value) for value in values.values())]
        for name, values in rows.items()
    ]
    return title, [[corner, *next(iter(rows.values()))], *cells]


def _iter_confusion_tables(names: list[str], matrix: list[list[int]]) -> Iterator[Table]:
    rows = {name: dict(zip(names, row, strict=True)) for name, row in zip(names, matrix, strict=True)}
    if len(names) <= MAX_MATRIX_COLUMNS:
        yield _build_table("Confusion matrix (a column for each predicted class)", "expected", rows)
        return
    errors = [(count, name, other) for name, row in rows.items() for other, count in row.items() if other != name]
    errors = sorted(errors, key=lambda error: -error[0])[:MAX_CONFUSION_ROWS]
    if cells := [[name, other, str(count)] for count, name, other in errors if count]:
        yield "The most frequent errors of the confusion matrix", [["expected", "predicted", "count"], *cells]
