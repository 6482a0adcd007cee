"""An `Inspection` as heat maps with a row for each token: hidden states, gates and attention heads."""

import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.cells import cell_len, set_cell_size

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.plots.attention import (
    create_named_paths,
    create_plot_figure,
    find_fonts,
    format_tick_labels,
    match_fonts,
)
from hf_gpt1_lstm.utils import markup

DPI, FONT_SIZE = 140, 9
ROW_INCHES, CHARACTER_INCHES, UNITS_INCHES, FIGURE_INCHES = 0.17, 0.08, 5.5, 13
MAX_LABEL_COUNT, MAX_LABEL_WIDTH = 36, 16  # on an axis; in Latin characters
OUTLIER_QUANTILE = 0.99  # a few units of a transformer are far larger than the rest

type Labels = dict[int, str]  # by position in the text


@dataclass(frozen=True)
class Panel:
    title: str
    values: np.ndarray  # (rows, units), or (queries, keys)
    labels: Labels
    is_weight: bool = False  # whether the values are in [0, 1]; otherwise they are signed
    is_attention: bool = False


@dataclass(frozen=True, repr=False)
class InlinePlots:
    html: str

    def _repr_html_(self) -> str:
        return self.html


def save_plots(
    inspection: Any, directory: str | os.PathLike, plot_format: str | None, layer: int | None, tokens: slice | None
) -> list[Path]:
    """Plot `layer`, or every layer. The default format is PNG, or SVG if the installed fonts lack a character."""
    figures = dict(_iter_figures(inspection, layer, tokens))
    labels = format_tick_labels([*inspection.tokens, *inspection.words])
    fonts, missing_characters = match_fonts(labels)
    plot_format = plot_format or ("svg" if missing_characters else "png")
    paths = create_named_paths(directory, list(figures), plot_format)
    fonts = find_fonts(labels) if plot_format == "png" else fonts  # the viewer renders the text of an SVG
    for path, panels in zip(paths, figures.values(), strict=True):
        _draw_panels(path, panels, fonts)
    return paths


def render_plots(inspection: Any, layer: int, tokens: slice | None) -> InlinePlots:
    with tempfile.TemporaryDirectory() as directory:
        paths = save_plots(inspection, directory, "svg", layer, tokens)
        images = [markup.render_image(path.read_bytes(), path.stem) for path in paths]
    return InlinePlots(str(markup.render_document(*(markup.render_block("plot", image) for image in images))))


def _iter_figures(inspection: Any, layer: int | None, tokens: slice | None) -> Iterator[tuple[str, list[Panel]]]:
    """Each figure's file stem and panels."""
    layer_count, token_count = len(inspection.hidden_states) - 1, len(inspection.tokens)
    if layer is not None and layer not in range(layer_count + 1):
        raise InputError(f"The layer to plot is {layer!r}, but must be from 0, the embeddings, to {layer_count}.")
    if not isinstance(tokens := tokens or slice(None), slice) or not (positions := range(token_count)[tokens]):
        raise InputError(f"The tokens to plot must be a non-empty slice of the positions 0 to {token_count - 1}.")
    token_labels = {position: inspection.tokens[position] for position in positions}
    word_labels = {i: inspection.words[i] for position in positions if (i := inspection.word_indices[position]) >= 0}
    arrays = inspection.get_arrays()
    for index in range(layer_count + 1) if layer is None else [layer]:
        suffix, name = f"{index:0{len(str(layer_count))}}", f"Layer {index}" if index else "Embeddings"
        by_token = Panel(f"{name}, by token", inspection.hidden_states[index][tokens], token_labels)
        by_word = Panel(f"{name}, by word", inspection.word_hidden_states[index][list(word_labels)], word_labels)
        yield f"hidden_states_{suffix}", [by_token, by_word] if word_labels else [by_token]
        if index and inspection.gates:
            yield (
                f"gates_{suffix}",
                [
                    Panel(
                        f"{name}, {gate.replace('_', ' ')}", arrays[gate][index][tokens], token_labels, "gate" in gate
                    )
                    for gate in inspection.gates
                ],
            )
        if index in arrays.get("attentions", ()):
            yield (
                f"attention_{suffix}",
                [
                    Panel(
                        f"{name}, head {head}", weights[tokens, tokens], token_labels, is_weight=True, is_attention=True
                    )
                    for head, weights in enumerate(arrays["attentions"][index], 1)
                ],
            )


def _draw_panels(path: Path, panels: Sequence[Panel], fonts: list[str]) -> None:
    """A grid that is laid out in inches, so that labels have one size in every figure."""
    ticks, is_attention = [_select_ticks(panel.labels) for panel in panels], panels[0].is_attention
    label_inches = 0.2 + CHARACTER_INCHES * max(cell_len(label) for labels in ticks for label in labels.values())
    height = ROW_INCHES * min(max(len(panels[0].values), 8), MAX_LABEL_COUNT)
    width = height if is_attention else UNITS_INCHES
    cell_width = label_inches + width + (0.15 if is_attention else 0.7)
    cell_height = height + 0.35 + (label_inches if is_attention else 0.4)
    column_count = min(max(2, min(4, int(FIGURE_INCHES / cell_width))), len(panels))
    size = column_count * cell_width, math.ceil(len(panels) / column_count) * cell_height
    style = {"font.family": fonts, "font.size": FONT_SIZE, "savefig.dpi": DPI, "axes.titlesize": FONT_SIZE + 2}
    with create_plot_figure(path, size, style | {"axes.linewidth": 0.4}) as figure:

        def add_axes(left: float, top: float, width: float, height: float) -> Any:
            return figure.add_axes((left / size[0], 1 - (top + height) / size[1], width / size[0], height / size[1]))

        for index, panel in enumerate(panels):
            row, column = divmod(index, column_count)
            left, top = column * cell_width + label_inches, row * cell_height + 0.3
            image = _draw_heat_map(add_axes(left, top, width, height), panel, ticks[index], width, height)
            if not is_attention or index == column_count - 1:
                label = "attention of a row to a column" if is_attention else None
                figure.colorbar(image, add_axes(left + width + 0.08, top, 0.1, height), label=label)


def _draw_heat_map(axes: Any, panel: Panel, ticks: dict[int, str], width: float, height: float) -> Any:
    from matplotlib.colors import Normalize, PowerNorm

    limit = 1.0 if panel.is_weight else float(np.quantile(abs(panel.values), OUTLIER_QUANTILE)) or 1.0
    # On a linear scale, attention that is spread over many tokens would be invisible.
    norm = PowerNorm(0.5, 0, 1) if panel.is_attention else Normalize(0 if panel.is_weight else -limit, limit)
    row_count, column_count = panel.values.shape
    # Two pixels for each attention weight keep a diagonal visible.
    pixels_per_inch = DPI / 2 if panel.is_attention else DPI
    values = _downsample(_downsample(panel.values, height * pixels_per_inch).T, width * pixels_per_inch).T
    options = {"extent": (-0.5, column_count - 0.5, row_count - 0.5, -0.5), "aspect": "auto", "interpolation": "none"}
    image = axes.imshow(values, cmap="Blues" if panel.is_weight else "RdBu_r", norm=norm, **options)
    axes.set(title=panel.title, yticks=[], xlabel="" if panel.is_attention else "unit")
    if panel.is_attention:
        axes.set_xticks([])
        axes.spines["left"].set_visible(False)  # in a long text it would hide the first column, which many heads use
    for index, label in ticks.items():  # ticks take several times as long to draw as texts
        axes.text(-0.04 / width, index, label, ha="right", va="center", transform=axes.get_yaxis_transform())
        if panel.is_attention:
            transform = axes.get_xaxis_transform()
            rotation = 90 * (len(label) > 1)
            axes.text(index, -0.04 / height, label, ha="center", va="top", rotation=rotation, transform=transform)
    return image


def _select_ticks(labels: Labels) -> dict[int, str]:
    """Labels by row. If not all fit, every nth one is shown, with its position."""
    step = math.ceil(len(labels) / MAX_LABEL_COUNT)
    ticks = {}
    for row, (position, token) in list(enumerate(labels.items()))[::step]:
        label = format_tick_labels([token.replace("\n", "↵")])[0] or "␣"
        if cell_len(label) > MAX_LABEL_WIDTH:
            label = set_cell_size(label, MAX_LABEL_WIDTH - 1) + "…"
        ticks[row] = f"{label} [{position}]" if step > 1 else label
    return ticks


def _downsample(values: np.ndarray, max_rows: float) -> np.ndarray:
    """Merge adjacent rows into their value of largest magnitude. A mean would erase single tokens and units."""
    if len(values) <= max_rows:
        return values
    starts = np.linspace(0, len(values), int(max_rows), endpoint=False).astype(int)
    maxima, minima = np.maximum.reduceat(values, starts), np.minimum.reduceat(values, starts)
    return np.where(maxima >= -minima, maxima, minima)
