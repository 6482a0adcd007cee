"""Temporary changes to process-wide state. One lock serializes them, so that each restores its prior state."""

import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

# Also held while transformers builds or loads a model, which patches `torch.nn.init` and the default dtype.
GLOBAL_STATE_LOCK = threading.RLock()

_eval_mode_lock = threading.Lock()
_eval_mode_counts: Counter[nn.Module] = Counter()  # the active `use_eval_mode` blocks of each model
_training_modules: dict[nn.Module, list[nn.Module]] = {}


@contextmanager
def suppress_warnings() -> Iterator[None]:
    with GLOBAL_STATE_LOCK, warnings.catch_warnings(action="ignore"):
        yield


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Disable dropout. The last thread to leave restores each module's mode."""
    with _eval_mode_lock:
        if not _eval_mode_counts[model]:
            _training_modules[model] = [module for module in model.modules() if module.training]
            model.eval()
        _eval_mode_counts[model] += 1
    try:
        yield
    finally:
        with _eval_mode_lock:
            _eval_mode_counts[model] -= 1
            if not _eval_mode_counts[model]:
                del _eval_mode_counts[model]
                for module in _training_modules.pop(model):
                    module.training = True
