from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image

from hf_gpt1_lstm import InputError
from hf_gpt1_lstm.plots import create_figure
from hf_gpt1_lstm.plots.attention import create_plot_paths, draw_alignment, draw_attention
from hf_gpt1_lstm.plots.loss_curves import draw_curves


def test_failed_figure_keeps_previous_file_and_rc_params(tmp_path):
    path, expected_size = tmp_path / "a.png", matplotlib.rcParams["font.size"]
    path.write_text("previous")
    with pytest.raises(ZeroDivisionError), create_figure(path, (1, 1), {"font.size": 3}):
        raise ZeroDivisionError
    assert [file.read_text() for file in tmp_path.iterdir()] == ["previous"]
    assert matplotlib.rcParams["font.size"] == expected_size


def test_draw_curves_does_not_parse_metric_names_as_math(tmp_path):
    points = np.array([[1.0, 2.0], [2.0, 1.0]])
    draw_curves({"loss": points, "valid_f1_$\\x$": points}, 2, tmp_path / "loss.png")
    with Image.open(tmp_path / "loss.png") as image:
        assert image.size == (900, 360)


def test_draw_alignment_keeps_file_created_after_path_validation(tmp_path):
    (path,) = create_plot_paths(tmp_path, 1, "svg")
    path.write_text("user data")
    with pytest.raises(InputError, match="is not a plot"):
        draw_alignment(path, ["a"], ["b"], [[1.0]], ["DejaVu Sans"])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["user data"]


@pytest.mark.parametrize("target", [["cat", "</s>", "dog", "</s>"], ["</s>"]])
def test_plots_omit_end_tokens_except_of_an_empty_text(tmp_path, target):
    alignment_path, attention_path = create_plot_paths(tmp_path, 2, "svg")
    draw_alignment(alignment_path, ["chat", "</s>"], target, [[0.9, 0.1]] * len(target), ["DejaVu Sans"])
    draw_attention(attention_path, np.ones((4, 4, 3)), target, torch.ones(len(target), 2, 2), ["DejaVu Sans"])
    for path, expected in (alignment_path, target[::2]), (attention_path, [w for w in target if w != "</s>"]):
        assert [text for text in ElementTree.parse(path).getroot().itertext() if text in target] == expected
