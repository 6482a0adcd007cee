"""Attention weights drawn as a heat map over source tokens or over an image."""

import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from torch import Tensor

from hf_gpt1_lstm.data.readers.images import METADATA_KEYS, PLOT_CREATOR, is_plot
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.plots import create_figure
from hf_gpt1_lstm.utils.global_state import suppress_warnings
from hf_gpt1_lstm.utils.markup import list_text_indices
from hf_gpt1_lstm.utils.messages import format_argument

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)

DEFAULT_FONT = "DejaVu Sans"  # bundled with matplotlib
CELL_INCHES, MAX_INCHES = 0.3, 30
PANELS_PER_ROW, PANEL_INCHES = 6, 1.8


def create_plot_paths(directory: str | os.PathLike, row_count: int, plot_format: str) -> list[Path]:
    """One writable path for each row, named by its 1-based number. Creates `directory`."""
    stems = [f"{number:0{len(str(row_count))}}" for number in range(1, row_count + 1)]
    return create_named_paths(directory, stems, plot_format)


def create_named_paths(directory: str | os.PathLike, stems: list[str], plot_format: str) -> list[Path]:
    if f".{plot_format}" not in METADATA_KEYS:
        raise InputError(f"plot_format is {plot_format!r}, but must be 'png' or 'svg'.")
    root = Path(directory).expanduser()
    paths = [root / f"{stem}.{plot_format}" for stem in stems]
    with _report_write_errors(root):
        root.mkdir(parents=True, exist_ok=True)
    for path in paths:
        with _report_write_errors(path):
            _check_replaceable(path)
    return paths


def find_fonts(texts: Iterable[str]) -> list[str]:
    """The families of `match_fonts`. Logs a warning if they lack a character."""
    families, missing = match_fonts(texts)
    if missing:
        logger.warning(
            f"No installed font has a glyph for {chr(min(missing))!r}, so a PNG shows a placeholder. Install one, "
            "such as Noto Sans CJK, and delete matplotlib's font cache; or use SVG, whose text the viewer renders."
        )
    return families


def match_fonts(texts: Iterable[str]) -> tuple[list[str], set[int]]:
    """Installed font families that together cover the characters of `texts`, and the code points that none has."""
    with suppress_warnings():  # the first import adds warning filters
        from matplotlib import font_manager

    missing = {ord(character) for text in texts for character in text if not character.isspace()}
    # The Last Resort font maps every character to a placeholder glyph.
    fonts = [font for font in font_manager.fontManager.ttflist if "Last Resort" not in font.name]
    families = [DEFAULT_FONT]
    for font in sorted(fonts, key=lambda font: (font.name != DEFAULT_FONT, font.name)):
        if missing and (covered := missing & _read_code_points(font.fname)):
            families.append(font.name)
            missing -= covered
    return list(dict.fromkeys(families)), missing


def draw_alignment(
    path: Path, source: Sequence[str], target: Sequence[str], weights: Sequence[Sequence[float]], fonts: list[str]
) -> None:
    """One row for each target token and one column for each source token. An empty text keeps its end token."""
    columns, rows = list_text_indices(source) or [0], list_text_indices(target) or [0]
    source, target = [source[index] for index in columns], [target[index] for index in rows]
    cell_size = min(CELL_INCHES, MAX_INCHES / max(len(source), len(target)))
    style = {"font.family": fonts, "font.size": 33 * cell_size, "savefig.dpi": 120}
    with create_plot_figure(path, (cell_size * len(source), cell_size * len(target)), style) as figure:
        axes = figure.add_axes((0, 0, 1, 1))
        cells = axes.imshow(np.take(weights, rows, 0)[:, columns], cmap="Blues", vmin=0, vmax=1, interpolation="none")
        figure.colorbar(cells, figure.add_axes((1 + 0.5 / len(source), 0, 0.4 / len(source), 1)), ticks=[0, 1])
        axes.xaxis.tick_top()
        axes.set_xticks(range(len(source)), format_tick_labels(source), rotation=60, ha="left", rotation_mode="anchor")
        axes.set_yticks(range(len(target)), format_tick_labels(target))


def crop_to_backbone_input(image: Image.Image, image_processor: Any) -> np.ndarray:
    """The region of `image` that the backbone receives, and its feature grid covers: (height, width, 3)."""
    values = image_processor(image, do_rescale=False, do_normalize=False, return_tensors="np")["pixel_values"]
    return values[0].transpose(1, 2, 0).clip(0, 255) / 255


def draw_attention(path: Path, image: np.ndarray, words: list[str], weights: Tensor, fonts: list[str]) -> None:
    """The image, then a copy for each word whose brightness follows `weights`: (words, rows, columns)."""
    panels, labels = [("", image)], format_tick_labels(words)
    for label, grid in ((labels[index], weights[index]) for index in list_text_indices(words)):
        mask = Image.fromarray((grid / grid.max()).numpy()).resize(image.shape[1::-1], Image.Resampling.BILINEAR)
        panels.append((label, image * (0.15 + 0.85 * np.asarray(mask).clip(0, 1)[..., None])))
    row_count, column_count = math.ceil(len(panels) / PANELS_PER_ROW), min(len(panels), PANELS_PER_ROW)
    size = PANEL_INCHES * column_count, 1.15 * PANEL_INCHES * row_count
    with create_plot_figure(path, size, {"font.family": fonts, "savefig.dpi": 110}) as figure:
        for number, (label, panel) in enumerate(panels, 1):
            axes = figure.add_subplot(row_count, column_count, number, title=label)
            axes.imshow(panel)
            axes.set_axis_off()
        figure.subplots_adjust(0, 0, 1, 1, wspace=0.03, hspace=0.15)


@contextmanager
def create_plot_figure(path: Path, size: tuple[float, float], style: dict[str, Any]) -> Iterator[Figure]:
    """Its metadata identifies the file as one that a later call may replace."""
    metadata = {METADATA_KEYS[path.suffix]: PLOT_CREATOR}
    with _report_write_errors(path), create_figure(path, size, style | {"savefig.bbox": "tight"}, **metadata) as figure:
        yield figure
        _check_replaceable(path)


def _check_replaceable(path: Path) -> None:
    if path.is_symlink() or (path.exists() and not is_plot(path)):
        raise FileExistsError(None, "it exists and is not a plot that this package wrote")


@contextmanager
def _report_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = f"Set {format_argument('plots')} to another directory."
        raise InputError(f"Cannot write {path}: {error.strerror}. {remedy}") from error


@cache
def _read_code_points(font_path: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        return frozenset(FT2Font(font_path).get_charmap())
    except OSError, RuntimeError:  # matplotlib's font cache may list a font that was uninstalled
        return frozenset()


def format_tick_labels(tokens: Iterable[str]) -> list[str]:
    """Replace control characters, which XML cannot hold."""
    return ["".join(character if character.isprintable() else "·" for character in t.strip(" ")) for t in tokens]
