"""`transformers.pipeline`, with the upstream tasks and ours, against `predict`, `score` and the models themselves."""

import json

import pytest
import tiny
import torch
import transformers
from datasets import Dataset
from ecosystem import STORED, Case, build_case, save_upstream_gpt
from tiny_images import image
from torch.testing import assert_close
from transformers import pipeline
from transformers.pipelines.pt_utils import KeyDataset

import hf_gpt1_lstm as ours

FAMILIES = pytest.mark.parametrize("family", ["GPT1", "LSTM"])
TEXTS = ["a b c", "d", "e f a a b"]
REVIEWS = ["the film was dull", "the soup", "the hotel was superb"]


def save_case(name, directory, **fields):
    case = build_case(name, **fields)
    case.model.save_pretrained(directory), case.tokenizer.save_pretrained(directory)
    return str(directory)


def train_from_upstream_gpt(task, directory, rows, **settings):
    save_upstream_gpt(directory / "base")
    ours.train(task, rows, directory / "model", model=directory / "base", valid=rows, precision="fp32", **settings)
    return directory / "model"


@pytest.mark.parametrize(
    ("family", "vocabulary"),
    [("lstm", "word"), ("lstm", "char"), ("lstm", "bpe"), ("gpt1", "word"), ("upstream", None)],
)
def test_text_generation_matches_generate(family, vocabulary, tmp_path):
    if family == "upstream":
        directory = train_from_upstream_gpt("lm", tmp_path, tiny.task_rows("lm"), max_steps=20, learning_rate=0.01)
    else:
        tiny.train("lm", directory := tmp_path / "model", family, vocabulary=vocabulary, max_steps=20)
    generator = pipeline("text-generation", directory, do_sample=False, max_new_tokens=4)
    prompts = ["the", "the film", "was", "the zebra was", "the soup was dull\nthe"]
    expected = [ours.generate(directory, prompt, max_new_tokens=4, temperature=0) for prompt in prompts]
    for batch_size in (1, 3):
        assert [result["generated_text"] for (result,) in generator(prompts, batch_size=batch_size)] == expected


def test_text_generation_summarizes():
    directory = STORED / "summarization-gpt1"
    actual = pipeline("text-generation", directory, do_sample=False)(REVIEWS[0], return_full_text=False)
    assert actual[0]["generated_text"] == ours.predict(directory, REVIEWS[:1], beams=1)[0]["prediction"]


@pytest.mark.parametrize(
    ("task", "stored", "upstream_class"),
    [
        ("text-generation", "lm-lstm", transformers.TextGenerationPipeline),
        ("text-classification", "classification-lstm", transformers.TextClassificationPipeline),
        ("token-classification", "tagging-lstm", transformers.TokenClassificationPipeline),
    ],
)
def test_upstream_pipelines_are_not_replaced(task, stored, upstream_class):
    assert type(pipeline(task, STORED / stored)) is upstream_class


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
def test_entities_keep_spacing_with_gpt1_vocabulary(tmp_path):
    rows = [{"tokens": ["by", "Elm", "Bay", "or", "oak"], "tags": ["O", "B-LOC", "I-LOC", "O", "B-LOC"]}] * 8
    directory = train_from_upstream_gpt("tagging", tmp_path, rows, max_steps=60, learning_rate=0.01)
    tagger = pipeline("token-classification", directory)
    for strategy in ("simple", "first", "average", "max"):
        entities = tagger("by Elm Bay or oak", aggregation_strategy=strategy)
        assert [entity["word"] for entity in entities] == ["elm bay", "oak"]


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_text_classification_with_truncation_matches_predict(family, tmp_path):
    tiny.train("classification", tmp_path, family, max_steps=5, max_length=8)
    text = " ".join(REVIEWS * 9)
    (result,), (record,) = (
        pipeline("text-classification", tmp_path)(text, truncation=True),
        ours.predict(tmp_path, [text]),
    )
    assert result["label"] == record["prediction"]
    assert result["score"] == pytest.approx(record["probabilities"][result["label"]], abs=1e-4)


def test_fine_tuned_checkpoint_keeps_upstream_tokenizer_rules(tmp_path):
    save_upstream_gpt(tmp_path / "base")
    model = ours.GPT1ForSequenceClassification.from_pretrained(tmp_path / "base")
    ours.add_task_tokens(model, tokenizer := transformers.AutoTokenizer.from_pretrained(tmp_path / "base"))
    model.save_pretrained(tmp_path / "model"), tokenizer.save_pretrained(tmp_path / "model")
    (result,) = pipeline("text-classification", tmp_path / "model")("I don't like it")
    (record,) = ours.predict(tmp_path / "model", ["I don't like it"])
    assert result["score"] == pytest.approx(record["probabilities"][result["label"]], abs=1e-4)


def test_trainer_checkpoint_is_scored_with_saved_tokenizer(tmp_path):
    model, tokenizer = save_upstream_gpt(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer.encode("I don't.")
    Case(model, tokenizer, [{"input_ids": ids, "labels": ids}], None).build_trainer(tmp_path).save_model()
    assert ours.load_tokenizer(tmp_path).encode("I don't.") == ids
    assert pipeline("sentence-scoring", tmp_path)("I don't.") == ours.score(tmp_path, None, ["I don't."])[0].to_dict()


@FAMILIES
@pytest.mark.parametrize("task_format", ["classification", "entailment", "similarity"])
def test_text_classification(family, task_format, tmp_path):
    directory = save_case(f"{family}ForSequenceClassification/{task_format}", tmp_path)
    rows = TEXTS if task_format == "classification" else list(zip(TEXTS, TEXTS[::-1], strict=True))
    inputs = [row if isinstance(row, str) else {"text": row[0], "text_pair": row[1]} for row in rows]
    actual = pipeline("text-classification", directory)(inputs, batch_size=3)
    for result, record in zip(actual, ours.predict(directory, rows), strict=True):
        assert result["label"] == record["prediction"]
        assert result["score"] == pytest.approx(record["probabilities"][result["label"]], abs=1e-4)


@FAMILIES
def test_token_classification(family, tmp_path):
    directory = save_case(f"{family}ForTokenClassification/tagging", tmp_path)
    actual = pipeline("token-classification", directory)(TEXTS, batch_size=3)
    expected = ours.predict(directory, [{"tokens": text.split()} for text in TEXTS])
    assert [[token["entity"] for token in row] for row in actual] == [record["prediction"] for record in expected]


def test_token_classification_finds_spans():
    (span,) = pipeline("token-classification", STORED / "tagging-lstm", aggregation_strategy="simple")(REVIEWS[0])
    first_tag = ours.predict(STORED / "tagging-lstm", [{"tokens": REVIEWS[0].split()}])[0]["prediction"][0]
    assert (f"B-{span['entity_group']}", REVIEWS[0][span["start"] : span["end"]]) == (first_tag, "the film")


@FAMILIES
def test_feature_extraction(family, tmp_path):
    case = build_case(f"{family}ForCausalLM")
    extractor = pipeline("feature-extraction", save_case(f"{family}ForCausalLM", tmp_path))
    assert type(extractor.model).__name__ == f"{family}Model"
    for text, features in zip(TEXTS, extractor(TEXTS, batch_size=3), strict=True):
        states = case.model.base_model(**case.tokenizer(text, return_tensors="pt")).last_hidden_state
        assert_close(torch.tensor(features)[:, : states.shape[1]], states)


def test_image_text_to_text():
    directory, images = STORED / "captioning-resnet", [image("red"), image("blue")]
    actual = pipeline("image-text-to-text", directory)(images, text=["", ""])
    captions = [record["prediction"] for record in ours.predict(directory, images)]
    assert [result["generated_text"] for result in actual] == captions


@pytest.mark.parametrize(
    ("task", "stored"),
    [
        ("multiple-choice", "multiple-choice-gpt1"),
        ("text-translation", "translation-lstm"),
        ("text-summarization", "summarization-gpt1"),
        ("image-captioning", "captioning-resnet"),
    ],
)
def test_task_pipelines_match_predict(task, stored, tmp_path):
    expected = json.loads((STORED / stored / "expected.json").read_bytes())
    rows = [image(color) for color in expected["rows"]] if task == "image-captioning" else expected["rows"]
    records = ours.predict(STORED / stored, rows, **expected["options"])
    pipe = pipeline(task, STORED / stored, **expected["options"])
    forward_calls = []
    pipe.model.get_input_embeddings().register_forward_hook(lambda *arguments: forward_calls.append(1))
    assert pipe(rows) == list(pipe(iter(rows))) == records
    batched = len(forward_calls) / 2
    forward_calls.clear()
    assert [pipe(row)["prediction"] for row in rows] == [record["prediction"] for record in records]
    assert batched < len(forward_calls)
    assert pipe([]) == []
    pipe.save_pretrained(tmp_path)
    assert pipeline(task, tmp_path)(rows, **expected["options"]) == records


@FAMILIES
def test_multiple_choice(family, tmp_path):
    directory, question = save_case(f"{family}ForMultipleChoice", tmp_path), ("a b", ["c", "d e", "f"])
    pipe = pipeline("multiple-choice", directory)
    inputs = pipe.tokenizer([question[0]] * 3, question[1], padding=True, return_tensors="pt")
    expected = pipe.model(**{name: value[None] for name, value in inputs.items()}).logits.softmax(dim=-1)[0]
    assert pipe(question)["probabilities"] == pytest.approx(expected.tolist(), abs=1e-5)
    with pytest.raises(ours.InputError, match="writes no text"):
        pipe(question, beams=2)


def test_summarization_pipeline_accepts_seq2seq(tmp_path):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(STORED / "translation-lstm", task_format="summarization")
    pipe = pipeline("text-summarization", model, tokenizer=ours.load_tokenizer(STORED / "translation-lstm"))
    assert pipe(REVIEWS[0]) == ours.predict(model, REVIEWS[:1])[0]


def test_captioning_pipeline_accepts_path(tmp_path):
    image("red").save(tmp_path / "red.png")
    pipe = pipeline("image-captioning", STORED / "captioning-resnet")
    for path in (tmp_path / "red.png", str(tmp_path / "red.png")):
        assert pipe(path)["prediction"] == pipe(image("red"))["prediction"]


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_sentence_scoring_batches_list(family):
    pipe, forward_calls = pipeline("sentence-scoring", STORED / f"lm-{family}"), []
    expected = [score.to_dict() for score in ours.score(STORED / f"lm-{family}", None, REVIEWS, per="word")]
    pipe.model.get_input_embeddings().register_forward_hook(lambda *arguments: forward_calls.append(1))
    assert pipe(REVIEWS, per="word") == expected
    assert len(forward_calls) == 1
    column = KeyDataset(Dataset.from_dict({"text": REVIEWS}), "text")
    assert list(pipe(column, per="word")) == expected
    assert pipe(REVIEWS[0])["logprob"] == pytest.approx(expected[0]["logprob"])


def test_sentence_scoring_reads_text_column():
    name, table = STORED / "lm-lstm", Dataset.from_dict({"id": range(len(REVIEWS)), "text": REVIEWS})
    pipe, expected = pipeline("sentence-scoring", name), ours.score(name, None, REVIEWS)
    records = [score.to_dict() for score in ours.score(name, None, table)]
    assert pipe(table) == pipe(table.to_list()) == records
    assert [(record["id"], record["logprob"]) for record in records] == list(enumerate(s.logprob for s in expected))
    assert pipe(table[0]) == {"id": 0} | pipe(REVIEWS[0])


def test_upstream_option_name_error_suggests_our_name():
    with pytest.raises(ours.InputError, match=r"no option 'num_beams'.*beams"):
        pipeline("text-translation", STORED / "translation-lstm")(REVIEWS, num_beams=2)


def test_sentence_scoring_matches_score_on_upstream_checkpoint(tmp_path):
    save_upstream_gpt(tmp_path)
    assert pipeline("sentence-scoring", tmp_path)("I don't.") == ours.score(tmp_path, None, ["I don't."])[0].to_dict()


def test_pipeline_rejects_model_of_another_task():
    with pytest.raises(ours.InputError, match="given one for lm"):
        pipeline("multiple-choice", STORED / "lm-gpt1")
