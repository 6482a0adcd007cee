"""Results as self-contained HTML, for the demo and notebooks. `join_html` escapes every string that is not `Html`."""

import base64
import io
import math
from collections.abc import Iterable, Sequence
from html import escape
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

END_LABEL = "</s>"  # of the end token
MAX_FITTING_LABELS = 18  # of a heat map on a phone
MAX_COLOR_BITS, TIE_BITS = 20, 0.005
HEAT_MAP_COLOR = 8, 48, 107

# Text has its host's color, and tints are translucent enough for a contrast of 4.5:1 in light and dark themes.
CSS = """
.gpt1-lstm {
  overflow-wrap: anywhere;
  .title { font-size: 1.5em; font-weight: 600; }
  .aside { font-size: .9em; margin: .3em 0 .8em; }
  .note, .problem, .line { padding: .5em .8em; margin: .4em 0; border-left: 4px solid #d97706; background: #8882; }
  .problem { border-color: #dc2626; }
  .line { border-color: #8886; background: none; padding-block: 0; margin-bottom: 1em; }
  .best { border-color: #16a34a; }
  .verdict { font-weight: 600; margin-bottom: .4em; }
  .answer { font-size: 1.25em; white-space: pre-wrap; margin: .3em 0; }
  .added { background: #3b82f630; }
  .words { display: flex; flex-wrap: wrap; gap: 4px; }
  .word { padding: .2em .45em; border-radius: 5px; text-align: center; }
  .word .text { font-size: 1.2em; }
  .word .under { font-size: .85em; }
  .unknown .text { text-decoration: underline dotted; }
  .differing { outline: 2px solid; outline-offset: -1px; font-weight: 600; }
  .bar { display: flex; justify-content: space-between; gap: 1em; padding: .4em .7em; margin: 4px 0; }
  .probability { flex: none; }
  .key .ramp { display: inline-block; width: 6em; height: .9em; margin: 0 .4em; border: 1px solid #888; }
  img { max-width: 100%; margin: 0 !important; border-radius: 0; }
  .panels { display: grid; grid-template-columns: repeat(auto-fill, minmax(110px, 1fr)); gap: 6px; text-align: center; }
  .panels img { display: block; width: 100%; aspect-ratio: var(--ratio); background: var(--image) 0 0 / 100% 100%; }
  .heat-map {
    overflow: auto; width: fit-content; max-width: 100%; max-height: 80vh; isolation: isolate;
    table, tr, td { margin: 0 !important; padding: 0 !important; border: 0 !important; background: white !important; }
    table { border-collapse: collapse; table-layout: auto; width: auto; }
    .sticky { position: sticky; top: 0; left: 0; }
    thead.sticky { z-index: 1; }
    .label { color: #111 !important; font: 12px/18px system-ui, sans-serif; white-space: pre; padding: 0 4px; }
    .rows .label { height: 18px; max-width: 30vw; overflow: hidden; text-overflow: ellipsis; text-align: right; }
    .columns { display: grid; grid-auto-flow: column; grid-auto-columns: minmax(13px, 24px); place-items: end center; }
    .columns .label { writing-mode: vertical-rl; line-height: 13px; padding: 4px 0; }
    img { display: block; width: 0; min-width: 100%; image-rendering: pixelated; outline: 1px solid #ccc; }
  }
}
"""


class Html(str):
    """Markup that this module rendered, and that must not be escaped again."""


def join_html(parts: Iterable[str]) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(part) for part in parts))


def render_element(tag: str, css_class: str, *content: str, **attributes: str) -> Html:
    pairs = (f'{name}="{escape(value)}"' for name, value in {"class": css_class, **attributes}.items())
    return Html(f"<{tag} {' '.join(pairs)}>" + ("" if tag == "img" else f"{join_html(content)}</{tag}>"))


def render_block(css_class: str, *content: str, **attributes: str) -> Html:
    return render_element("div", css_class, *content, **attributes)


def render_document(*content: str) -> Html:
    """`content` with its style sheet. The other classes stop MathJax from reading `$` as a formula."""
    return render_block("gpt1-lstm tex2jax_ignore mathjax_ignore", Html(f"<style>{CSS}</style>"), *content)


def render_answer(*content: str) -> Html:
    return render_block("answer", *content, dir="auto")


def render_image(image: bytes, description: str, **attributes: str) -> Html:
    """`image` is a PNG or an SVG file."""
    return render_element("img", "", src=_format_data_url(image), alt=description, **attributes)


def _format_data_url(image: bytes) -> str:
    subtype = "png" if image.startswith(b"\x89PNG") else "svg+xml"
    return f"data:image/{subtype};base64,{base64.b64encode(image).decode()}"


def _encode_png(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels.round().astype(np.uint8)).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def _encode_tint(color: tuple[int, int, int], opacity: ArrayLike) -> bytes:
    """A PNG of one color, with a pixel for each value of `opacity`: (rows, columns) in [0, 1]."""
    return _encode_png(np.stack(np.broadcast_arrays(*color, 255 * np.clip(opacity, 0, 1)), axis=-1))


def _render_key(title: str, minimum: str, maximum: str, colors: Iterable[str]) -> Html:
    ramp = render_element("span", "ramp", style=f"background: linear-gradient(to right, {', '.join(colors)})")
    return render_block("aside key", f"{title} ", render_element("nobr", "", minimum, ramp, maximum))


def _render_word(text: str, caption: str, color: str, css_class: str = "word") -> Html:
    content = render_block("text", text), render_block("under", caption)
    return render_block(css_class, *content, style=f"background: {color}")


def _format_surprisal_color(bits: float) -> str:
    return f"rgb(234 88 12 / {0.7 * min(max(bits, 0) / MAX_COLOR_BITS, 1) ** 1.5:.2f})"


SURPRISAL_KEY = _render_key(
    "Surprisal in bits:", "0", f"{MAX_COLOR_BITS}+", map(_format_surprisal_color, range(0, MAX_COLOR_BITS + 1, 5))
)


def render_surprisals(score: Any, differing_index: int | None = None) -> Html:
    """A `Score`'s spans and totals. The span at `differing_index` is outlined."""
    words = [
        _render_word(
            span.text or ("(end)" if score.get_label(span) == END_LABEL else "␣"),
            f"{span.surprisal:.1f}",
            _format_surprisal_color(span.surprisal),
            "word" + " unknown" * span.unknown + " differing" * (index == differing_index),
        )
        for index, span in enumerate(score.spans or ())
    ]
    totals = f"Log-probability {score.logprob:.2f}."
    if score.perplexity is not None:
        totals += f" Perplexity {score.perplexity:,.5g} per token."
    if score.unknown and words:
        totals += " A dotted word is outside the vocabulary, and is scored as the unknown token."
    return join_html([render_block("words", *words or [score.text], dir="auto"), render_block("aside", totals)])


def render_comparison(scores: Sequence[Any]) -> Html:
    """Several `Score`s with the most probable marked, and the first word in which each differs from that one."""
    best, *others = sorted(scores, key=lambda score: -score.logprob)
    if not others:
        return join_html([SURPRISAL_KEY, render_surprisals(best)])
    margin = (best.logprob - others[0].logprob) / math.log(2)
    verdict = f"The most probable line, by {margin:,.2f} bits." if margin >= TIE_BITS else "Tied for the most probable."
    parts = [SURPRISAL_KEY, render_block("aside", "An outline marks the first difference from the most probable line.")]
    for score in scores:
        pairs = zip_longest(*([span.text for span in s.spans] for s in (score, others[0] if score is best else best)))
        words = render_surprisals(score, next((i for i, (left, right) in enumerate(pairs) if left != right), None))
        is_best = (best.logprob - score.logprob) / math.log(2) < TIE_BITS
        parts.append(render_block("line" + " best" * is_best, render_block("verdict", verdict * is_best), words))
    return join_html(parts)


def render_tags(words: Sequence[str], predicted_tags: Sequence[str], tag_names: Sequence[str]) -> Html:
    """B-X and I-X share a color, and O has none."""
    types = {name: name[2:] if name[1:2] == "-" else name for name in tag_names if name != "O"}
    type_order = sorted({*types.values()})
    # Steps of the golden angle keep any number of hues apart.
    colors = {name: f"hsl({137.5 * type_order.index(types[name])} 80% 55% / .35)" for name in types}
    cells = (_render_word(word, tag, colors.get(tag, "none")) for word, tag in zip(words, predicted_tags, strict=True))
    return render_block("words", *cells, dir="auto", style="margin-bottom: .8em")


def render_bars(probabilities: Iterable[tuple[str, float]]) -> Html:
    return join_html(
        render_block(
            "bar",
            render_block("text", name, dir="auto"),
            render_block("probability", f"{probability:.1%}"),
            style=f"background: linear-gradient(to right, #3b82f666 {probability:.1%}, #8881 {probability:.1%})",
        )
        for name, probability in probabilities
    )


def render_heat_map(
    column_labels: Sequence[str], row_labels: Sequence[str], weights: ArrayLike, title: str = "Weight:"
) -> Html:
    """`weights` is (rows, columns) in [0, 1]. The columns shrink to fit, and then scroll under fixed labels."""
    columns, rows = (
        render_block(css_class, *(render_block("label", " ".join(label.split())) for label in labels))
        for css_class, labels in (("columns", column_labels), ("rows", row_labels))
    )
    # One image, since an element for each cell is too slow for a long text.
    cells = render_image(_encode_tint(HEAT_MAP_COLOR, weights), "Heat map", style=f"height: {18 * len(row_labels)}px")
    table = Html(
        f'<table><thead class="sticky"><tr><td class="sticky"></td><td>{columns}</td></tr></thead>'
        f'<tr><td class="sticky">{rows}</td><td>{cells}</td></tr></table>'
    )
    if max(len(row_labels), len(column_labels)) > MAX_FITTING_LABELS:
        title = f"{len(row_labels)} rows and {len(column_labels)} columns, which scroll if they do not fit. {title}"
    key = _render_key(title, "0", "1", ["white", f"rgb{HEAT_MAP_COLOR}"])
    return join_html([render_block("heat-map", table, tabindex="0"), key])


def list_text_indices(labels: Sequence[str]) -> list[int]:
    """The rows or columns that a figure shows: all but those of end tokens."""
    return [index for index, label in enumerate(labels) if label != END_LABEL]


def render_alignment(source: Sequence[str], target: Sequence[str], weights: ArrayLike) -> Html:
    """The `alignment` of a translation or a summary, without its end tokens."""
    columns, rows = list_text_indices(source), list_text_indices(target)
    if not (rows and columns):
        return Html()
    title = "Attention of each output token (rows) to each source token (columns):"
    weights = np.asarray(weights)[np.ix_(rows, columns)]
    return render_heat_map([source[i] for i in columns], [target[i] for i in rows], weights, title)


def render_attention_maps(image: np.ndarray, target: Sequence[str], weights: ArrayLike) -> Html:
    """`image`, (height, width, 3) in [0, 1], then a copy for each token whose brightness follows its `weights`."""
    weights = np.asarray(weights)
    grids = [(target[index], weights[index]) for index in list_text_indices(target)]
    panels = [
        render_block(
            "panel",
            render_image(_encode_tint((0, 0, 0), 0.85 * (1 - grid / grid.max())), "Attention map"),
            render_block("label", token),
        )
        for token, grid in [("", np.ones((1, 1))), *grids]
    ]
    style = f"--image: url({_format_data_url(_encode_png(255 * image))}); --ratio: {image.shape[1]} / {image.shape[0]}"
    key = _render_key("The image, then each word's attention:", "none", "its maximum", ["#262626", "white"])
    return join_html([render_block("panels", *panels, style=style), key])
