"""Rescoring against `score`, a textbook edit distance and exhaustive search."""

import functools
import json
import math
import random

import numpy as np
import pytest
import tiny
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.data.nbest import Hypothesis, Utterance
from hf_gpt1_lstm.inference import error_rates, rescoring
from hf_gpt1_lstm.inference.transcript_formats import TranscriptEncoder, TranscriptFormat
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

PROSE = [f"The {thing} I saw in London wasn't {mood}." for thing in tiny.THINGS for mood in ("great", "dull")]
TRANSCRIPTS = [line.upper().rstrip(".") for line in PROSE]


def build_rows(count=12, seed=0):
    """The first pass prefers a hypothesis with its words out of order."""
    rng, rows = random.Random(seed), []
    for index, review in enumerate(tiny.reviews(count, seed)):
        words = review["text"].upper().split()
        for text, score in (words[::-1], -1), (words, -1 - rng.random()), (words[:2], -3):
            rows.append({"id": index, "text": " ".join(text), "score": score, "reference": " ".join(words)})
    return rows


@pytest.fixture(scope="module")
def model(trained):
    return ours.load_model(trained("lm"))


def fit_model(lines, vocabulary):
    """A model that has memorized the style of `lines`, and its tokenizer."""
    tokenizer = build_tokenizer(lines * 2, vocabulary, min_count=1)
    ids = torch.tensor([tokenizer("\n" + "\n".join(lines[:6]) + "\n")["input_ids"]])
    sizes = {"embedding_size": 24, "hidden_size": 24, "num_hidden_layers": 1, "initializer_range": 0.1}
    model = ours.LSTMForCausalLM(tiny.config("lstm", vocab_size=len(tokenizer), **sizes))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(40):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    return model.eval(), tokenizer


def test_edit_distance_matches_recurrence():
    @functools.cache
    def compute_distance(a, b):
        if not (a and b):
            return len(a) + len(b)
        substitution = compute_distance(a[1:], b[1:]) + (a[0] != b[0])
        return min(substitution, compute_distance(a[1:], b) + 1, compute_distance(a, b[1:]) + 1)

    rng = random.Random(0)
    for _ in range(100):
        a, b = (rng.choices(["a", "ab", "b", "好"], k=rng.randint(0, 7)) for _ in range(2))
        assert error_rates.count_errors([a], b) == [compute_distance(tuple(a), tuple(b))]


def test_error_units_ignore_case_and_punctuation():
    expected = ["it's", "well-known", "the", "boys'", "3.5"]
    assert error_rates.split_units("“It’s WELL-KNOWN,” -- the boys' 3.5...", False) == expected
    assert error_rates.split_units("今天 很好，ＯＫ。", True) == list("今天很好ok")


@pytest.mark.parametrize(("lm_weight", "word_bonus"), [(0, 0), (0.05, 0), (0.7, -8), (0, 2)])
def test_selection_maximizes_weighted_score(model, lm_weight, word_bonus):
    rows = build_rows()
    result = ours.rescore_nbest(model, rows, lm_weight=lm_weight, word_bonus=word_bonus, context=False)
    scores = ours.score(model, None, [row["text"].lower() for row in rows], end=True)
    for row, score in zip(rows, scores, strict=True):
        row["total"] = row["score"] + lm_weight * score.logprob + word_bonus * len(row["text"].split())
    expected = [max(rows[start : start + 3], key=lambda row: row["total"]) for start in range(0, len(rows), 3)]
    assert [(r["id"], r["text"]) for r in result] == [(row["id"], row["text"]) for row in expected]
    assert [r["total_score"] for r in result] == pytest.approx([row["total"] for row in expected], abs=1e-3)
    assert result.metrics["wer_after"] == pytest.approx(100 * sum(r["errors"] for r in result) / 48)


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_tuning_corrects_first_pass_at_any_score_scale(model, scale):
    tuning_rows, rows = ([row | {"score": scale * row["score"]} for row in build_rows(seed=seed)] for seed in (1, 2))
    result = ours.rescore_nbest(model, rows, tuning_data=tuning_rows)
    assert [result.metrics[f"wer_{name}"] for name in ("before", "after", "oracle")] == [100, 0, 0]
    assert result.to_pandas()["rank"].tolist() == [2] * 12 and "wer_oracle" in result._repr_html_()
    weights = {name: result.metrics[name] for name in ("lm_weight", "word_bonus")}
    assert [r["text"] for r in ours.rescore_nbest(model, rows, **weights)] == [r["text"] for r in result]


def test_tuning_is_near_exhaustive_minimum_and_keeps_set_weight():
    rng, lists = np.random.default_rng(0), []
    for _ in range(30):
        errors = rng.integers(0, 5, 4)
        utterance = Utterance("u", [Hypothesis("", score, {}) for score in rng.normal(-errors, 2)], "")
        lists.append(rescoring.ScoredList(utterance, rng.normal(-errors, 2), rng.integers(3, 7, 4), errors, 5))

    def count_errors(*weights):
        return sum(scored.errors[scored.compute_totals(*weights).argmax()] for scored in lists)

    lm_weight, word_bonus, counts = rescoring.tune_weights(lists, None, 0.3)
    assert word_bonus == 0.3 and counts["after"] == count_errors(lm_weight, 0.3)
    assert counts["after"] == min(count_errors(weight, 0.3) for weight in rescoring.LM_WEIGHTS)


def test_default_weights_are_not_tuned_on_references(model, caplog):
    metrics = ours.rescore_nbest(model, build_rows()).metrics
    assert (metrics["lm_weight"], metrics["word_bonus"]) == (0.5, 0) and "tuning_data" in caplog.text


@pytest.mark.parametrize(
    ("lines", "vocabulary", "hypotheses", "expected"),
    [
        (PROSE, "word", TRANSCRIPTS, PROSE[0]),
        (PROSE, "bpe", TRANSCRIPTS, PROSE[0]),
        (PROSE, "bpe", PROSE, PROSE[0]),
        ([line.lower() for line in PROSE], "char", TRANSCRIPTS, PROSE[0].lower()),
        (TRANSCRIPTS, "word", PROSE, TRANSCRIPTS[0]),
        (TRANSCRIPTS, "bpe", PROSE, TRANSCRIPTS[0]),
        (TRANSCRIPTS, "char", TRANSCRIPTS, TRANSCRIPTS[0]),
        (["it was n't <unk> 's turn"] * 9, "word", ["IT WASN'T"], "it was n't"),
        (["今天天气很好。", "我们去公园。"], "char", ["今天 天气 很 好"], "今天天气很好。"),
    ],
)
def test_hypotheses_get_format_of_training_text(lines, vocabulary, hypotheses, expected):
    torch.manual_seed(0)
    encoder = TranscriptEncoder(*fit_model(lines, vocabulary))
    assert encoder.format_text(hypotheses[0], encoder.select_format(hypotheses[:4])) == expected


@pytest.mark.parametrize("family", ["gpt1", "lstm", "gpt2"])
@pytest.mark.parametrize("context", ["paragraph", "lines"])
def test_context_is_previous_first_hypotheses_across_chunks(family, context, monkeypatch):
    monkeypatch.setattr(rescoring, "CHUNK_CHARACTERS", 50)
    tokenizer = build_tokenizer(["ab ba."], "char", min_count=1)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=23, n_embd=8, n_layer=1, n_head=1, initializer_range=0.5))
    model = model if family == "gpt2" else tiny.model(family, "ForCausalLM")
    texts = [["A B", "BB"], ["AB", "B"], ["BA", ""], ["A", "B A"]]
    utterances = [Utterance("u", [Hypothesis(text, 0, {}) for text in row], None) for row in texts]
    transcript_format = TranscriptFormat("lower", full_stop=".", context=context)
    lists = rescoring.score_lists(TranscriptEncoder(model, tokenizer), utterances, transcript_format, False)
    history = "\n"
    for row, scored in zip(texts, lists, strict=True):
        lines = [" " * history.endswith(".") + f"{text.lower()}." for text in row]
        for line, logprob in zip(lines, scored.logprobs, strict=True):
            ids = torch.tensor([tokenizer(history + line)["input_ids"]])
            logprobs = model.eval()(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
            assert logprob == pytest.approx(logprobs[-len(line) :].sum().item(), abs=1e-3)
        history += lines[0] + "\n" * (context == "lines")


def test_context_length_is_bounded(model):
    encoder = TranscriptEncoder(model, ours.load_tokenizer(model.name_or_path))
    sequences, _ = encoder.encode_lists([["the soup was"]] * 200, TranscriptFormat(context="lines"), [])
    lengths = [context_length - 1 for _, context_length in sequences[20:]]
    assert (min(lengths), max(lengths)) == (64, 256)


def test_unknown_word_shares_probability_of_unknown_token(model):
    (score,) = ours.score(model, None, ["the zebra was great"], end=True)
    (record,) = ours.rescore_nbest(model, [("a", "the zebra was great", 0)], lm_weight=1)
    assert record["logprob"] == pytest.approx(score.logprob + math.log(1e100 / model.config.vocab_size), abs=1e-3)


def test_chinese_gets_character_error_rate(model):
    rows = [("a", "今天 天汽 很好", 0, "今天天气很好。"), ("a", "今天天气很好", -1, "今天天气很好。")]
    metrics = ours.rescore_nbest(model, rows, lm_weight=0).metrics
    assert (metrics["cer_before"], metrics["cer_oracle"]) == (pytest.approx(100 / 6), 0) and "wer_before" not in metrics


def test_output_keeps_columns_and_existing_files(model, tmp_path):
    rows, path = [{"id": 7, "speaker": "x", "text": "THE SOUP", "score": 0}], tmp_path / "best.jsonl"
    result = ours.rescore_nbest(model, rows, output=path)
    assert json.loads(path.read_text()) == result[0] and result[0].items() >= rows[0].items()
    with pytest.raises(ours.InputError, match="overwrite=True"):
        ours.rescore_nbest(model, rows, output=path)


@pytest.mark.parametrize("options", [{"lm_weight": -1}, {"lm_weight": "1"}, {"word_bonus": math.nan}, {"context": "x"}])
def test_invalid_option_is_named(model, options):
    with pytest.raises(ours.InputError, match=next(iter(options))):
        ours.rescore_nbest(model, build_rows(), **options)
