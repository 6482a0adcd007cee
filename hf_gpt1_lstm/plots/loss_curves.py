"""The figure in a model card: the training losses and the validation metrics by step."""

import json
import math
from collections import defaultdict
from pathlib import Path

import numpy as np

from hf_gpt1_lstm.plots import create_figure

LOSS_PLOT_FILE = "loss.png"
MAX_POINTS = 200  # a longer curve is downsampled by averaging, since its noise would hide the trend
VALIDATION_PREFIX = "valid_"
STYLE = {"savefig.dpi": 100, "axes.spines.top": False, "axes.spines.right": False, "lines.linewidth": 1.2}


def read_curves(log_path: Path) -> dict[str, np.ndarray]:
    """For each loss and each validation metric in a run's log, its (step, value) rows."""
    curves = defaultdict(list)
    for record in map(json.loads, log_path.read_bytes().splitlines()):
        for name, value in record.items():
            if name.endswith("loss") or name.startswith(VALIDATION_PREFIX):
                curves[name].append((record["step"], value))
    return {name: np.array(points, dtype=float) for name, points in curves.items()}


def draw_curves(curves: dict[str, np.ndarray], best_step: int, path: Path, is_training_data: bool = False) -> None:
    """The training losses on the left, and on the right one subplot for each metric, since their scales differ."""
    metric_names = [name for name in curves if name.startswith(VALIDATION_PREFIX)]
    title = "Metrics on the training data" if is_training_data else "Validation"
    with create_figure(path, (9, 3.6), STYLE, Software=None) as figure:
        shape = (len(metric_names), 2) if metric_names else (1, 1)
        grid = figure.add_gridspec(*shape, left=0.07, right=0.98, bottom=0.14, top=0.91, wspace=0.25)
        loss_axes = figure.add_subplot(grid[:, 0], title="Training", xlabel="step")
        loss_axes.locator_params(axis="x", nbins=5, integer=True, steps=None)
        for name in (name for name in curves if name not in metric_names):
            curve, stride = curves[name], math.ceil(len(curves[name]) / MAX_POINTS)
            points = np.array([curve[start : start + stride].mean(axis=0) for start in range(0, len(curve), stride)])
            loss_axes.plot(*points.T, label=name, marker="." if len(points) < 10 else "")
        if loss_axes.lines:
            loss_axes.legend(loc="upper right", frameon=False)
        for row, name in enumerate(metric_names):
            axes = figure.add_subplot(grid[row, 1], sharex=loss_axes, ylabel=name.removeprefix(VALIDATION_PREFIX))
            axes.plot(*curves[name].T, marker=".", color="C3")
            axes.axvline(best_step, color="gray", linestyle="--", linewidth=0.8)
            is_last = row == len(metric_names) - 1
            axes.set(title=title * (row == 0), xlabel="step" * is_last)
            axes.tick_params(labelbottom=is_last)
