"""What `evaluate` and the card give beside a labeled task's metrics: baselines, intervals and per-class results."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import chain, compress
from typing import Any

import numpy as np

from hf_gpt1_lstm.metrics import class_counts, classification, compute_metric
from hf_gpt1_lstm.metrics.class_counts import MatchTable, compute_f1, compute_micro_f1, divide_or_zero
from hf_gpt1_lstm.metrics.intervals import (
    compute_bootstrap_intervals,
    compute_correlation_interval,
    compute_wilson_interval,
)

CALIBRATION_BIN_COUNT = 15
MAX_INTERVAL_ROWS = 2000  # with more, the interval of an accuracy is within 0.022 of it
MAX_MATRIX_CLASSES = 256

type Report = dict[str, Any]  # the floats are metrics, and the other values are details


def compute_calibration_error(is_correct: np.ndarray, confidences: np.ndarray) -> float:
    """The expected calibration error (Naeini et al. 2015), over bins of equal width that include their upper edge."""
    bins = (np.ceil(confidences.ravel() * CALIBRATION_BIN_COUNT) - 1).clip(0).astype(np.int64)
    return float(np.abs(np.bincount(bins, (is_correct - confidences).ravel())).sum() / bins.size)


def build_regression_report(predictions: Sequence[float], references: Sequence[float]) -> Report:
    metrics, row_count = compute_metric(classification.Correlation, predictions, references), len(references)
    report: Report = metrics | {"row_count": row_count}
    if row_count <= MAX_INTERVAL_ROWS:
        report["confidence_intervals"] = {
            name: compute_correlation_interval(value, row_count, name == "spearman") for name, value in metrics.items()
        }
    return report


def build_choice_report(predictions: Sequence[int], references: Sequence[int], confidences: Sequence[float]) -> Report:
    is_correct, row_count = np.equal(predictions, references), len(references)
    report: Report = {"accuracy": float(is_correct.mean())}
    report |= {
        "calibration_error": compute_calibration_error(is_correct, np.array(confidences)),
        "row_count": row_count,
    }
    if row_count <= MAX_INTERVAL_ROWS:
        report["confidence_intervals"] = {"accuracy": compute_wilson_interval(report["accuracy"], row_count)}
    return report


def build_single_label_report(
    predictions: Sequence[int], references: Sequence[int], confidences: Sequence[float], names: Sequence[str]
) -> Report:
    table = MatchTable.from_labels(predictions, references, len(names))
    compute_metrics = partial(class_counts.compute_single_label_metrics, class_names=names)
    report = {name: float(value) for name, value in compute_metrics(table.count_items()).items()}
    details, supports = build_choice_report(predictions, references, confidences), Counter(references)
    if intervals := details.get("confidence_intervals"):
        bootstrapped = compute_bootstrap_intervals(table, compute_metrics, min(supports.values()))
        details["confidence_intervals"] = bootstrapped | intervals
    [(majority_id, majority_count)] = supports.most_common(1)
    accuracy = majority_count / len(references)
    macro_f1 = 2 * accuracy / (1 + accuracy) / len(supports)
    details["majority_baseline"] = {"prediction": names[majority_id], "accuracy": accuracy, "macro_f1": macro_f1}
    return report | details | _describe_classes(table, names) | _count_confusions(predictions, references, len(names))


def build_multi_label_report(
    predictions: Sequence[list[int]], references: Sequence[list[int]], confidences: Sequence, names: Sequence[str]
) -> Report:
    """The calibration error is over the binary decisions for every row and class."""
    table, row_count = MatchTable.from_labels(predictions, references, len(names)), len(references)
    report: Report = compute_metric(classification.MultiLabelMetrics, predictions, references)
    report["calibration_error"] = compute_calibration_error(np.equal(predictions, references), np.array(confidences))
    report["row_count"] = row_count
    if row_count <= MAX_INTERVAL_ROWS:
        intervals = compute_bootstrap_intervals(table, class_counts.compute_multi_label_metrics, row_count)
        intervals["exact_match"] = compute_wilson_interval(report["exact_match"], row_count)
        report["confidence_intervals"] = intervals
    [(majority, _)] = Counter(map(tuple, references)).most_common(1)
    baseline = compute_metric(classification.MultiLabelMetrics, [list(majority)] * row_count, references)
    report["majority_baseline"] = {"prediction": list(compress(names, majority)), **baseline}
    correct, predicted, expected = table.count_items().astype(np.int64)
    cells = [row_count - predicted - expected + correct, predicted - correct, expected - correct, correct]
    return (
        report | _describe_classes(table, names) | {"confusion_matrix": np.stack(cells, 1).reshape(-1, 2, 2).tolist()}
    )


def build_tagging_report(predictions: list[list[str]], references: list[list[str]], has_spans: bool) -> Report:
    """The classes are the span types if `has_spans`, and otherwise the tags. Intervals resample whole sentences."""
    tables = classification.build_tag_tables(predictions, references, has_spans)
    report: Report = {name: float(compute_micro_f1(table.count_items())) for name, (table, _) in tables.items()}
    report["row_count"] = len(references)
    if len(references) <= MAX_INTERVAL_ROWS:
        report["confidence_intervals"] = {
            name: compute_bootstrap_intervals(table, lambda counts: {"": compute_micro_f1(counts)}, len(references))[""]
            for name, (table, _) in tables.items()
        }
    table, names = tables["f1" if has_spans else "accuracy"]
    report |= _describe_classes(table, names)
    if has_spans or not names:
        return report
    ids = {name: index for index, name in enumerate(names)}
    predicted, expected = ([ids[tag] for tag in chain.from_iterable(side)] for side in (predictions, references))
    return report | _count_confusions(predicted, expected, len(names))


def _describe_classes(table: MatchTable, names: Sequence[str]) -> Report:
    counts = table.count_items()
    columns = {"precision": divide_or_zero(counts[0], counts[1]), "recall": divide_or_zero(counts[0], counts[2])}
    columns |= {"f1": compute_f1(counts), "support": counts[2].astype(np.int64)}
    return {"per_class": {name: {key: columns[key][i].item() for key in columns} for i, name in enumerate(names)}}


def _count_confusions(predictions: Sequence[int], references: Sequence[int], class_count: int) -> Report:
    """Rows are the expected classes, and columns the predicted ones."""
    if class_count > MAX_MATRIX_CLASSES:
        return {}
    counts = np.bincount(np.array(references) * class_count + predictions, minlength=class_count**2)
    return {"confusion_matrix": counts.reshape(class_count, class_count).tolist()}
