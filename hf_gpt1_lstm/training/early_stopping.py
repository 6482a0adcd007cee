"""Ending a run whose validation metric has stopped improving. It depends only on the synchronized, stored state."""

import math
from dataclasses import dataclass
from typing import Literal

from hf_gpt1_lstm.training.checkpoints import TrainerState

AUTO_PATIENCE = 5
MIN_STALE_FRACTION = 0.25  # of the run, so that frequent validations do not stop it on a short plateau
COOLDOWN_RATIO = 0.2  # of the steps before it, which recovers the gain of a full decay (Hägele et al. 2024)


@dataclass(frozen=True)
class EarlyStopping:
    """A numeric `patience` stops immediately, as in transformers.

    With "auto" the learning rate first decays to 0 in a cooldown, since the noise of a high rate can cause the plateau.
    """

    patience: int | Literal["auto"] | None
    metric_name: str
    lower_is_better: bool

    def update_state(self, state: TrainerState) -> str | None:
        """Call after each validation. If it schedules the end of the run, it returns a message."""
        if self.patience is None or state.cooldown or state.progress == 1:
            return None
        score = state.metrics[self.metric_name] * (-1 if self.lower_is_better else 1)
        if state.best_score is None or score > state.best_score:
            state.best_score, state.best_progress, state.stale_validation_count = score, state.progress, 0
            return None
        state.stale_validation_count += 1
        message = f"{self.metric_name} has not improved for {state.stale_validation_count} validations. Stopping early"
        if self.patience != "auto" and state.stale_validation_count >= self.patience:
            state.progress = 1.0
            return f"{message}."
        is_stale = state.stale_validation_count >= AUTO_PATIENCE
        is_stale &= state.progress - state.best_progress >= MIN_STALE_FRACTION
        if self.patience == "auto" and is_stale and state.progress * (1 + COOLDOWN_RATIO) < 1:
            state.cooldown = [state.step, state.step + math.ceil(COOLDOWN_RATIO * state.step)]
            return f"{message}, after decaying the learning rate until step {state.cooldown[1]}."
        return None


def compute_cooldown_factor(state: TrainerState) -> float:
    """The factor of the learning rate at `state.step`. It is 0 once the cooldown has ended."""
    if not state.cooldown:
        return 1.0
    start, end = state.cooldown
    return (end - state.step) / (end - start)
