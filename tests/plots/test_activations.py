"""The plots of `inspect_model`, read back from SVG."""

import base64
import re
from xml.etree import ElementTree

import numpy as np
from ecosystem import STORED

from hf_gpt1_lstm import Inspection, inspect_model
from hf_gpt1_lstm.plots import activations


def list_texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def build_inspection(tokens):
    states = [np.ones((len(tokens), 4), dtype=np.float32)]
    return Inspection("", tokens, [0] * len(tokens), tokens, list(range(len(tokens))), states, states, {}, None)


def test_notebook_plots_keep_tokens_as_text():
    html = build_inspection(["<script>", "$x$", "宝玉", "\x00", "\n", " "])._repr_html_()
    [svg] = map(base64.b64decode, re.findall(r'src="data:image/svg\+xml;base64,([^"]+)', html))
    assert {"<script>", "$x$", "宝玉", "·", "↵", "␣"} <= set(list_texts(svg))


def test_long_text_has_spaced_labels_and_a_range_has_all(tmp_path):
    inspection = build_inspection([f"w{index}" for index in range(360)])
    for tokens, expected in (None, [f"w{i} [{i}]" for i in range(0, 360, 10)]), (slice(7, 10), ["w7", "w8", "w9"]):
        [path] = activations.save_plots(inspection, tmp_path, "svg", None, tokens)
        assert [text for text in list_texts(path.read_bytes()) if text.startswith("w")] == 2 * expected


def test_default_format_is_svg_only_without_a_font(tmp_path):
    # No font has a glyph for this Han character, whose code point is among the last assigned.
    for token, suffix in ("soup", ".png"), ("\U000323af", ".svg"):
        assert activations.save_plots(build_inspection([token]), tmp_path, None, None, None)[0].suffix == suffix


def test_downsampling_keeps_extreme_values():
    values = np.zeros((1000, 2))
    values[123, 0], values[999, 1] = 5, -7
    actual = activations._downsample(values, 10)
    assert actual.shape == (10, 2) and (actual[1, 0], actual[9, 1], np.count_nonzero(actual)) == (5, -7, 2)


def test_each_architecture_has_its_figures(tmp_path):
    for name, stem, title in (
        ("lm-lstm", "gates_1", "Layer 1, forget gate"),
        ("lm-gpt1", "attention_1", "Layer 1, head 2"),
    ):
        inspect_model(STORED / name, "the soup", plots=tmp_path / name, plot_format="svg", plot_layer=1)
        assert {path.stem for path in (tmp_path / name).iterdir()} == {"hidden_states_1", stem}
        assert {title, "soup"} <= set(list_texts((tmp_path / name / f"{stem}.svg").read_bytes()))
