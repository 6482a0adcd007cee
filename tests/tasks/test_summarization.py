import re

import pytest
import tiny
import torch
import torch.nn.functional as F
from rouge_score.rouge_scorer import RougeScorer
from torch.testing import assert_close
from transformers import pipeline

import hf_gpt1_lstm as ours
from hf_gpt1_lstm import evaluate, load_tokenizer, predict
from hf_gpt1_lstm.data.readers.rows import Rows
from hf_gpt1_lstm.tasks.registry import get_task
from hf_gpt1_lstm.tasks.summarization import derive_no_repeat_ngram_size, encode_pairs


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("masks_source", [False, True])
@pytest.mark.parametrize("coef", [0, 0.5])
def test_loss_is_target_loss_plus_lm_coef_times_source_loss(training, masks_source, coef):
    model = tiny.model("gpt1", "ForCausalLM", task_format="summarization", lm_coef=coef).train(training)
    rows = tiny.pairs(0)
    target_total = source_total = count = 0
    labels = []
    for row in rows:
        ids, middle = torch.tensor(row), row.index(tiny.DELIMITER)
        losses = F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        target_total, count = target_total + losses[middle:].sum(), count + len(losses[middle:])
        source_total += losses[:middle].mean() * len(losses[middle:])
        labels.append([-100] * (middle + 1) + row[middle + 1 :] if masks_source else row)
    output = model(**tiny.pad(rows, "left"), labels=tiny.pad(labels, "left")["input_ids"])
    assert_close(output.task_loss, target_total / count)
    assert_close(output.loss, (target_total + coef * source_total) / count)


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_each_architecture_learns_to_summarize(trained, family):
    assert evaluate(trained("summarization", family), tiny.task_rows("summarization"))["rougeL"] > 70


@pytest.mark.parametrize("beams", [1, 3])
def test_summary_is_independent_of_batch_size(trained, beams, caplog):
    directory, sources = (
        trained("summarization", "gpt1"),
        ["the soup was great", "", "the film", "the song was dull " * 20],
    )
    together = predict(directory, sources, beams=beams)
    assert together == predict(directory, sources, beams=beams, batch_size=1)
    assert together[1] == {"prediction": ""}
    assert re.search(r"1 of 4 rows were truncated to \d+ tokens. The first is the list, item 4", caplog.text)


def test_upstream_text_generation_pipeline_matches_predict(trained):
    directory = trained("summarization", "gpt1")
    (upstream,) = pipeline("text-generation", model=str(directory))(
        "the soup was great", do_sample=False, return_full_text=False
    )
    assert upstream["generated_text"].strip() == predict(directory, ["the soup was great"])[0]["prediction"]


def test_encode_pairs_truncates_only_the_source(trained):
    tokenizer = load_tokenizer(trained("summarization", "gpt1"))
    examples = encode_pairs(tokenizer, Rows("data", {"source": ["the soup " * 50], "target": ["good soup " * 5]}))
    ((ids,),), (labels,) = examples.rows, examples.labels
    assert len(ids) == 32
    assert tokenizer.decode([label for label in labels if label != -100][:-1]).split() == ["good", "soup"] * 5


def test_rouge_matches_the_library_on_english_and_reads_other_scripts():
    prediction, reference = "Tom's late; he won't come at 5_30!", "Tom won't be coming, he's late."
    expected = RougeScorer(["rouge1", "rouge2", "rougeL"]).score(reference, prediction)
    metrics = get_task("summarization").compare_texts([prediction], [[reference]])
    assert metrics == pytest.approx({name: 100 * score.fmeasure for name, score in expected.items()})
    assert get_task("summarization").compare_texts(["他很好"], [["他不好"]])["rouge1"] == pytest.approx(200 / 3)


def test_undertrained_summarizer_generates_no_control_token(tmp_path):
    run = tiny.train("summarization", tmp_path, "gpt1", max_steps=2)
    assert not any("<|" in row["prediction"] for row in ours.predict(run, tiny.task_rows("summarization", 8)))


def test_no_repeat_ngram_size_allows_what_targets_repeat():
    distinct, repeating = [1, 2, 3, 4, 5], [1, 2, 3, 4, 9, 1, 2, 3, 4]
    assert derive_no_repeat_ngram_size([distinct] * 99 + [repeating]) == 3
    assert derive_no_repeat_ngram_size([distinct] * 9 + [repeating]) == 5


def test_rouge_takes_the_best_reference():
    assert get_task("summarization").compare_texts(["a b", "c d"], [["x y", "a b"], ["x y"]])["rouge2"] == 50


def test_continued_training_keeps_max_new_tokens(trained, tmp_path):
    directory = trained("summarization", "gpt1")
    rows = [(f"the {noun} was great", "good") for noun in ("soup", "film", "song")]
    run = ours.train("summarization", rows, tmp_path, model=directory, max_steps=1)
    before, after = (ours.load_model(name).generation_config.max_new_tokens for name in (directory, run.out))
    assert after == before > 2
