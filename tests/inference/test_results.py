"""Results stay lists and dicts, convert to data frames, and display in a notebook."""

import copy
import json
import pickle
from html.parser import HTMLParser

import pandas as pd
import pytest
import tiny
import tiny_images
import yaml
from ecosystem import STORED
from tiny_images import feature_cache  # noqa: F401

from hf_gpt1_lstm import evaluate, predict, rank, score
from hf_gpt1_lstm.inference.results import EvaluationReport

MARKUP = "<script>alert(1)</script>"


def parse_display(result):
    """The tags and the text of a result's HTML."""
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.append(tag), texts.append
    parser.feed(result._repr_html_())
    return tags, " ".join(texts)


@pytest.mark.parametrize(
    ("function", "name", "options"),
    [(predict, "translation-lstm", {"alignment": True}), (evaluate, "classification-lstm", {})],
)
def test_results_serialize_as_builtin_types(function, name, options):
    result = function(STORED / name, tiny.task_rows(name.partition("-")[0], 4), **options)
    expected = json.loads(json.dumps(result))
    assert result == expected == copy.deepcopy(result) == pickle.loads(pickle.dumps(result))
    assert yaml.safe_load(yaml.safe_dump(result)) == yaml.safe_load(yaml.dump(result)) == expected
    assert b"hf_gpt1_lstm" not in pickle.dumps(result)


@pytest.mark.parametrize("per", [None, "word"])
def test_scores_display_text_and_convert_to_a_tidy_table(per):
    rows = [{"text": f"the {MARKUP}", MARKUP: 7}, {"text": "soup", MARKUP: 8}]
    scores = score(STORED / "lm-lstm", None, rows, per=per)
    frame = scores.to_pandas()
    assert frame[MARKUP].tolist() == ([7, 7, 8] if per else [7, 8])
    assert frame.logprob.sum() == pytest.approx(sum(item.logprob for item in scores))
    for result in scores, scores[:1], scores[0]:
        tags, text = parse_display(result)
        assert "script" not in tags and MARKUP in text


def test_long_list_displays_its_first_items():
    tags, text = parse_display(rank(STORED / "lm-lstm", None, ["the soup"] * 25))
    assert tags.count("tr") == 1 + 20 and "first 20 of 25" in text


def test_predictions_have_a_column_for_each_class():
    records = predict(STORED / "classification-lstm", [{"text": "the soup", "plot": MARKUP, "alignment": "left"}])
    assert records.to_pandas().probability_good.item() == records[0]["probabilities"]["good"]
    tags, text = parse_display(records)
    assert "script" not in tags and MARKUP in text


def test_report_has_a_row_for_each_group():
    rows = [row | {"kind": MARKUP if index < 3 else "other"} for index, row in enumerate(tiny.reviews(8))]
    report = evaluate(STORED / "classification-lstm", rows, group_by="kind")
    frame = report.to_pandas().set_index("group")
    assert frame.row_count.to_dict() == {MARKUP: 3, "other": 5}
    assert frame.accuracy_low["other"] == report["groups"]["other"]["confidence_intervals"]["accuracy"][0]
    tags, text = parse_display(report)
    assert "script" not in tags and MARKUP in text and "95% CI" in text
    pd.testing.assert_frame_equal(EvaluationReport(perplexity=2.5).to_pandas(), pd.DataFrame({"perplexity": [2.5]}))


def test_alignments_display_from_weights_or_from_a_plot(tmp_path):
    records = predict(STORED / "translation-lstm", ["the soup", ""], alignment=True)
    for result in records, records[0]["alignment"]:
        tags, text = parse_display(result)
        assert tags.count("img") == 1 and "soup" in text
    assert parse_display(predict(STORED / "translation-lstm", ["the soup"], plots=tmp_path))[0].count("img") == 1


def test_caption_displays_a_map_for_each_word_even_after_its_image_is_deleted(tmp_path):
    tiny_images.image("red").save(path := tmp_path / "red.png")
    records = predict(STORED / "captioning-resnet", path, alignment=True)
    word_count = sum(token != "</s>" for token in records[0]["alignment"]["target"])
    html = records._repr_html_()
    path.unlink()
    assert parse_display(records)[0].count("img") == html.count("<img") == 1 + word_count
    assert len(records._repr_html_()) < len(html)
