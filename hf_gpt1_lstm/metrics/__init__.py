"""Metrics as local `evaluate` modules, which work offline. The import is slow, so callers defer it."""

import logging
import unicodedata
from collections.abc import Sequence
from typing import Any

from hf_gpt1_lstm.utils.global_state import suppress_warnings

# Importing these libraries adds warning filters and sets the levels of their loggers. Both are reverted.
with suppress_warnings():
    _levels = {name: logging.getLogger(name).level for name in ("datasets", "evaluate")}
    import datasets
    import evaluate

    for _name, _level in _levels.items():
        logging.getLogger(_name).setLevel(_level)


class LocalMetric(evaluate.Metric):
    """A subclass defines `_compute`, and its docstring is the metric's description."""

    # The types of one prediction and one reference, in the notation of `datasets.Features`.
    prediction_type: Any = datasets.Value("string")
    reference_type: Any = datasets.List(prediction_type)

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({"predictions": self.prediction_type, "references": self.reference_type})
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features)


def compute_metric(
    metric_class: type[LocalMetric], predictions: Sequence, references: Sequence, **options: Any
) -> dict[str, float]:
    # The constructor writes to HF_HOME, and `compute` reseeds NumPy's global generator. `_compute` is stateless, so
    # it needs neither.
    metric = object.__new__(metric_class)
    values = metric._compute(_normalize_texts(predictions), _normalize_texts(references), **options)
    return {name: float(value) for name, value in values.items()}


def _normalize_texts(value: Any) -> Any:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    return list(map(_normalize_texts, value)) if isinstance(value, Sequence) else value
