"""A classifier's confusion matrix as a heat map."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from rich.cells import cell_len

from hf_gpt1_lstm.plots.attention import create_named_paths, create_plot_figure, find_fonts, format_tick_labels

logger = logging.getLogger(__name__)

MAX_LABEL_LENGTH = 40
MATRIX_INCHES, MIN_CELL_INCHES, MAX_CELL_INCHES = 6.0, 0.2, 1.1


def draw_confusion_matrix(report: Mapping[str, Any], directory: str | os.PathLike, plot_format: str) -> None:
    """Each cell shows its count, and is shaded by its fraction of the row, so that a rare class is as visible."""
    if "confusion_matrix" not in report:
        logger.warning("This model has no confusion matrix, so there is nothing to plot.")
        return
    [path] = create_named_paths(directory, ["confusion_matrix"], plot_format)
    names = [
        name if len(name) <= MAX_LABEL_LENGTH else name[: MAX_LABEL_LENGTH - 1] + "…" for name in report["per_class"]
    ]
    rows, counts = format_tick_labels(names), np.array(report["confusion_matrix"])
    columns, titles = rows, {"xlabel": "Predicted", "ylabel": "Expected"}
    if counts.ndim == 3:  # multi-label: a binary matrix for each class, whose true negatives would hide the rest
        counts, titles = counts.reshape(-1, 4)[:, [3, 2, 1]], {}
        columns = ["true\npositives", "false\nnegatives", "false\npositives"]
    fractions = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    height = min(max(MATRIX_INCHES / len(rows), MIN_CELL_INCHES), MAX_CELL_INCHES)
    width, font_size = height if titles else MAX_CELL_INCHES, min(12, 40 * height)
    style = {"font.family": find_fonts(rows), "font.size": font_size, "savefig.dpi": 120, "axes.labelsize": 13}
    with create_plot_figure(path, (width * len(columns), height * len(rows)), style) as figure:
        axes = figure.add_axes((0, 0, 1, 1))
        axes.set(**titles)
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none", aspect="auto")
        is_rotated = bool(titles) and max(map(cell_len, columns)) * font_size > 100 * width
        rotation: dict[str, Any] = {"rotation": 60, "ha": "right", "rotation_mode": "anchor"} if is_rotated else {}
        axes.set_xticks(range(len(columns)), columns, **rotation)
        axes.set_yticks(range(len(rows)), rows)
        for draw_lines, (count, length) in (axes.hlines, counts.shape), (axes.vlines, counts.shape[::-1]):
            draw_lines(np.arange(count - 1) + 0.5, -0.5, length - 0.5, color="0.88", linewidth=0.4)
        count_size = min(font_size, 95 * width / len(str(counts.max())))
        for row, column in np.argwhere((counts > 0) | (len(rows) <= 10)).tolist():
            color = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=color, size=count_size)
