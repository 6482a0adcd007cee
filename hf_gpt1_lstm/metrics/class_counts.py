"""The counts behind every class metric, and the metrics as functions of them. C: classes."""

from collections.abc import Collection, Sequence

import numpy as np

type Item = tuple[int, tuple]  # a class id, and what it applies to within a row, such as a span
type Values = dict[str, np.ndarray]


class MatchTable:
    """The correct, the predicted and the expected items of each row."""

    def __init__(self, predicted: Sequence[set[Item]], expected: Sequence[set[Item]], class_count: int) -> None:
        entries = [
            (row, group * class_count + class_id)
            for row, (left, right) in enumerate(zip(predicted, expected, strict=True))
            for group, items in enumerate((left & right, left, right))
            for class_id, _ in items
        ]
        self.rows, self.bins = np.array(entries, dtype=np.int64).reshape(-1, 2).T
        self.row_count, self.class_count = len(expected), class_count

    @classmethod
    def from_labels(cls, predictions: Sequence, references: Sequence, class_count: int) -> MatchTable:
        """Each label is a class id or a multi-hot vector."""

        def list_items(label: int | Collection[int]) -> set[Item]:
            ids = [index for index, value in enumerate(label) if value] if isinstance(label, Collection) else [label]
            return {(class_id, ()) for class_id in ids}

        return cls(list(map(list_items, predictions)), list(map(list_items, references)), class_count)

    def count_items(self, weights: np.ndarray | None = None) -> np.ndarray:
        """(3, C): the correct, predicted and expected counts. Row `weights` of shape (B, rows) give (3, B, C)."""
        if weights is None:
            return self.count_items(np.ones((1, self.row_count)))[:, 0]
        bin_count = 3 * self.class_count
        bins = self.bins + bin_count * np.arange(len(weights))[:, None]
        counts = np.bincount(bins.ravel(), weights[:, self.rows].ravel(), bin_count * len(weights))
        return counts.reshape(len(weights), 3, self.class_count).swapaxes(0, 1)


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, 1)


def compute_f1(counts: np.ndarray) -> np.ndarray:
    return divide_or_zero(2 * counts[0], counts[1] + counts[2])


def compute_micro_f1(counts: np.ndarray) -> np.ndarray:
    return compute_f1(counts.sum(axis=-1))


def compute_macro_f1(counts: np.ndarray) -> np.ndarray:
    """The mean over the classes that are predicted or expected."""
    return divide_or_zero(compute_f1(counts).sum(axis=-1), (counts[1] + counts[2] > 0).sum(axis=-1))


def compute_matthews(counts: np.ndarray) -> np.ndarray:
    """Gorodkin (2004). scikit-learn's needs memory quadratic in the number of classes."""
    (correct_count, _, row_count), (_, predicted, expected) = counts.sum(axis=-1), counts
    covariance = correct_count * row_count - (predicted * expected).sum(axis=-1)
    variances = (row_count**2 - (counts[1:] ** 2).sum(axis=-1)).prod(axis=0)
    return divide_or_zero(covariance, np.sqrt(variances))


def compute_single_label_metrics(counts: np.ndarray, class_names: Sequence[str]) -> Values:
    f1, macro_f1, is_binary = compute_f1(counts), compute_macro_f1(counts), len(class_names) == 2
    values = {"accuracy": compute_micro_f1(counts), "f1": f1[..., 1] if is_binary else macro_f1}
    values |= {"macro_f1": macro_f1, "matthews": compute_matthews(counts)}
    return values | {f"f1_{name}": f1[..., index] for index, name in enumerate(class_names) if is_binary}


def compute_multi_label_metrics(counts: np.ndarray) -> Values:
    return {"micro_f1": compute_micro_f1(counts), "macro_f1": compute_macro_f1(counts)}
