import itertools
import random
import re
import shutil

import numpy as np
import pytest
import tiny
import torch
from seqeval.metrics import f1_score
from tokenizers import decoders, normalizers
from torch.testing import assert_close
from transformers import pipeline

from hf_gpt1_lstm import InputError, evaluate, load_model, load_tokenizer, predict, train
from hf_gpt1_lstm.data.tag_scheme import decode_valid_tags, extract_spans, has_span_tags
from hf_gpt1_lstm.metrics import compute_metric
from hf_gpt1_lstm.metrics.classification import TaggingMetrics

NAMES = ["O", "B-X", "I-X", "B-Y", "I-Y"]


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_tag_can_depend_on_later_word(trained, family):
    assert evaluate(trained("tagging", family), tiny.task_rows("tagging"))["f1"] > 0.95


def test_tags_ignore_later_words_without_read_twice(tmp_path):
    run = tiny.train("tagging", tmp_path, max_steps=60, eval_steps=60, read_twice=False)
    first, second = predict(run, ["the soup was great", "the soup was dull"])
    assert first["prediction"][:3] == second["prediction"][:3]


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_read_twice_equals_single_pass_over_repeated_row(family):
    twice, once = (tiny.model(family, "ForTokenClassification", read_twice=flag) for flag in (True, False))
    ids, labels = torch.tensor(tiny.pairs(0)[:1]), torch.tensor(tiny.pairs(0)[:1]) % 2
    output = twice(ids, labels=labels)
    assert_close(output.logits, once(ids.repeat(1, 2)).logits[:, ids.shape[1] :])
    assert_close(output.task_loss, torch.nn.functional.cross_entropy(output.logits[0], labels[0]))
    assert_close(output.lm_loss, once(ids, labels=labels).lm_loss)


@pytest.mark.parametrize("vocabulary", ["bpe", "char", "word"])
def test_predict_returns_one_tag_per_word(vocabulary, tmp_path):
    run = tiny.train("tagging", tmp_path, "gpt1", max_steps=1, vocabulary=vocabulary)
    sentences = [["the", "x" * 200, " ", "🙂", "", "很", "好"], [], [""], ["soup"] * 100]
    records = predict(run, sentences)
    assert [record["tokens"] for record in records] == sentences
    assert [len(record["prediction"]) for record in records] == list(map(len, sentences))


def test_upstream_token_classification_pipeline_finds_span(trained):
    tagger = pipeline("token-classification", model=str(trained("tagging", "gpt1")), aggregation_strategy="simple")
    assert [(span["entity_group"], span["start"], span["end"]) for span in tagger("the soup was dull")] == [
        ("bad", 0, 8)
    ]


def test_evaluate_accepts_decimal_tag_names(trained):
    model = load_model(trained("tagging"))
    model.config.id2label = {number: f"{number}.0" for number in model.config.id2label}
    model.config.data_format["spans_begin_with_b"] = False
    (record,) = predict(model, ["the soup was dull"])
    assert evaluate(model, [{"tokens": record["tokens"], "tags": record["prediction"]}])["accuracy"] == 1


def test_evaluate_rejects_tags_of_another_task(trained):
    with pytest.raises(InputError, match="item 1 has the tag 'NOUN'"):
        evaluate(trained("tagging"), [{"tokens": ["soup"], "tags": ["NOUN"]}])


@pytest.mark.parametrize("seed", range(10))
def test_span_f1_matches_seqeval(seed):
    rng = random.Random(seed)
    names = NAMES + ["S-X", "E-X"] * (seed % 2)
    expected = [rng.choices(names, k=rng.randint(1, 8)) for _ in range(10)]
    actual = [[tag if rng.random() < 0.7 else rng.choice(names) for tag in tags] for tags in expected]
    assert compute_metric(TaggingMetrics, actual, expected)["f1"] == pytest.approx(f1_score(expected, actual))


@pytest.mark.parametrize("seed", range(10))
def test_decoding_matches_exhaustive_search(seed):
    scores = np.random.default_rng(seed).normal(size=(1 + seed % 5, len(NAMES)))

    def is_valid(tags):
        pairs = itertools.pairwise(["O", *(NAMES[tag] for tag in tags)])
        return all(tag[0] != "I" or before[1:] == tag[1:] for before, tag in pairs)

    valid = filter(is_valid, itertools.product(range(len(NAMES)), repeat=len(scores)))
    assert tuple(decode_valid_tags(scores, NAMES)) == max(valid, key=lambda tags: scores[range(len(tags)), tags].sum())


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("letters", ["BIES", "BILU", "BMES"])
def test_closed_span_decoding_matches_exhaustive_search(letters, seed):
    names = ["O", *(f"{letter}-X" for letter in letters)]
    scores = np.random.default_rng(seed).normal(size=(1 + seed % 4, len(names)))
    sequences = itertools.product(range(len(names)), repeat=len(scores))
    valid = (tags for tags in sequences if re.fullmatch("(0|4|12*3)*", "".join(map(str, tags))))
    expected = max(valid, key=lambda tags: scores[range(len(tags)), tags].sum())
    assert tuple(decode_valid_tags(scores, names, must_end=True)) == expected


@pytest.mark.parametrize("tags", ["B-X I-X L-X O U-Y", "B-X M-X E-X O S-Y", "B_X I_X I_X O B_Y", "b-X i-X i-X o b-Y"])
def test_span_schemes_give_equal_spans(tags):
    assert has_span_tags(tags.split())
    assert extract_spans(tags.split()) == {("X", 0, 2), ("Y", 4, 4)}


@pytest.mark.parametrize("tag", ["o", "B-Good", "B_good", "E-Good", "NA", "0", "good", "B-good,B-bad"])
def test_ambiguous_tag_is_rejected_with_its_sentence(tag, tmp_path):
    rows = [*tiny.task_rows("tagging"), {"tokens": ["pie"], "tags": [tag]}]
    with pytest.raises(InputError, match=f"item 49 has the tag '{tag}'.*problem_type"):
        tiny.train("tagging", tmp_path, data=rows)


def test_problem_type_keeps_every_tag(tmp_path):
    rows = [{"tokens": [thing, "pie"], "tags": ["NA", "na"]} for thing in tiny.THINGS]
    run = tiny.train("tagging", tmp_path, data=rows, max_steps=1, problem_type="single_label_classification")
    assert load_model(run).config.id2label == {0: "NA", 1: "na"}


def test_word_of_several_tokens_is_one_pipeline_entity_without_inside_tags_in_the_data(tmp_path):
    rows = [{"tokens": ["to", thing, "by"], "tags": ["O", "B-X", "O"]} for thing in ("zag", "zig", "gaz")] * 4
    run = tiny.train("tagging", tmp_path, data=rows, valid=rows, vocabulary="char", max_steps=80, eval_steps=80)
    tagger = pipeline("token-classification", str(run.out), aggregation_strategy="simple")
    assert [(entity["start"], entity["end"]) for entity in tagger("to zig by")] == [(3, 6)]


def test_evaluation_matches_tags_in_another_case(trained):
    rows = tiny.task_rows("tagging")
    respelled = [row | {"tags": [tag.swapcase() for tag in row["tags"]]} for row in rows]
    assert evaluate(trained("tagging"), respelled) == evaluate(trained("tagging"), rows)


def test_calibration_lowers_outside_bias_to_maximize_f1(tmp_path):
    """A word that is a span 40% of the time: the likeliest tag scores 0, and naming it every time 4 / 7."""
    rows = [{"tokens": ["see", "rome"], "tags": ["O", "B-x" if number % 5 < 2 else "O"]} for number in range(40)]
    run = tiny.train("tagging", tmp_path, data=rows, valid=rows, max_steps=60, eval_steps=60, batch_size=40)
    assert run.metrics["f1"] == pytest.approx(4 / 7) == evaluate(run, rows)["f1"]


def test_lowercasing_model_learns_tags_from_capitals(trained, tmp_path):
    start = shutil.copytree(trained("lm", "gpt1"), tmp_path / "start")
    tokenizer = load_tokenizer(start)
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.backend_tokenizer.decoder = decoders.WordPiece()
    tokenizer.save_pretrained(start)
    rows = [
        {"tokens": ["the", spelling, "was"], "tags": ["O", tag, "O"]}
        for thing in tiny.THINGS
        for spelling, tag in [(thing, "O"), (thing.title(), "B-name"), (thing.upper(), "B-name")]
    ]
    rows += [{"tokens": ["the", "Soup", "Garden"], "tags": ["O", "B-name", "I-name"]}]
    settings = {"max_steps": 120, "eval_steps": 120, "learning_rate": 5e-3, "extend_vocabulary": False}
    run = train("tagging", rows, tmp_path / "out", rows, start, **settings)
    assert run.metrics["f1"] == 1
    tagger = pipeline("token-classification", str(run.out), aggregation_strategy="simple")
    assert tagger("the hotel was") == []
    assert [(item["start"], item["end"]) for item in tagger("the Hotel was")] == [(4, 9)]
