"""Metrics for class labels, regression scores and tags."""

import math
import operator
import statistics
from collections.abc import Callable, Iterable, Sequence

import datasets

from hf_gpt1_lstm.data.tag_scheme import extract_spans
from hf_gpt1_lstm.metrics import LocalMetric
from hf_gpt1_lstm.metrics.class_counts import (
    MatchTable,
    compute_micro_f1,
    compute_multi_label_metrics,
    compute_single_label_metrics,
)


class Accuracy(LocalMetric):
    """The fraction of correct predictions."""

    prediction_type = reference_type = datasets.Value("int32")

    def _compute(self, predictions: list[int], references: list[int]) -> dict[str, float]:
        return {"accuracy": statistics.fmean(map(operator.eq, predictions, references, strict=True))}


class ClassificationMetrics(Accuracy):
    """Accuracy, F1 (of class 1 if there are two classes, else the macro average) and Matthews correlation."""

    def _compute(
        self, predictions: list[int], references: list[int], class_names: Sequence[str] = ("0", "1")
    ) -> dict[str, float]:
        counts = MatchTable.from_labels(predictions, references, max(*predictions, *references, 1) + 1).count_items()
        return {name: float(value) for name, value in compute_single_label_metrics(counts, class_names).items()}


class MultiLabelMetrics(LocalMetric):
    """Micro and macro F1, and the fraction of rows whose multi-hot vector is entirely correct."""

    prediction_type = reference_type = datasets.List(datasets.Value("int32"))

    def _compute(self, predictions: list[list[int]], references: list[list[int]]) -> dict[str, float]:
        counts = MatchTable.from_labels(predictions, references, len(references[0])).count_items()
        scores = {name: float(value) for name, value in compute_multi_label_metrics(counts).items()}
        return scores | {"exact_match": statistics.fmean(map(operator.eq, predictions, references, strict=True))}


class Correlation(LocalMetric):
    """Pearson and Spearman correlation; 0 if the predictions or the references are constant."""

    prediction_type = reference_type = datasets.Value("float64")

    def _compute(self, predictions: list[float], references: list[float]) -> dict[str, float]:
        if not all(map(math.isfinite, predictions)):
            return {"pearson": math.nan, "spearman": math.nan}
        if len(set(predictions)) < 2 or len(set(references)) < 2:
            return {"pearson": 0.0, "spearman": 0.0}
        return {
            "pearson": statistics.correlation(predictions, references),
            "spearman": statistics.correlation(predictions, references, method="ranked"),
        }


class TaggingMetrics(LocalMetric):
    """Word-level accuracy and span-level F1."""

    prediction_type = reference_type = datasets.List(datasets.Value("string"))

    def _compute(
        self, predictions: list[list[str]], references: list[list[str]], has_spans: bool = True
    ) -> dict[str, float]:
        tables = build_tag_tables(predictions, references, has_spans)
        return {name: float(compute_micro_f1(table.count_items())) for name, (table, _) in tables.items()}


def build_tag_tables(
    predictions: list[list[str]], references: list[list[str]], has_spans: bool
) -> dict[str, tuple[MatchTable, list[str]]]:
    """For each metric, the table whose micro F1 it is, and its class names: the tags, or the span types."""

    def build_table(list_items: Callable[[list[str]], Iterable[tuple]]) -> tuple[MatchTable, list[str]]:
        sides = [[list(list_items(tags)) for tags in sentences] for sentences in (predictions, references)]
        names = sorted({item[0] for sentences in sides for items in sentences for item in items})
        ids = {name: index for index, name in enumerate(names)}
        predicted, expected = ([{(ids[item[0]], item[1:]) for item in items} for items in side] for side in sides)
        return MatchTable(predicted, expected, len(names)), names

    tables = {"accuracy": build_table(lambda tags: zip(tags, range(len(tags)), strict=True))}
    return tables | {"f1": build_table(extract_spans)} if has_spans else tables
