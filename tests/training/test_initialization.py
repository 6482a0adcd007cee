"""`create_checkpoint` and the `init` command."""

import pytest
import tiny
import torch
import transformers
from ecosystem import STORED, save_upstream_gpt
from safetensors.torch import load_file
from torch.testing import assert_close

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.cli.commands import init
from hf_gpt1_lstm.data.sources import DataSource
from hf_gpt1_lstm.tasks.registry import get_task
from hf_gpt1_lstm.training.run_config import resolve_run_config

SETTINGS = {"vocabulary": "word", "min_count": 1, "embedding_size": 8, "hidden_size": 8}


@pytest.mark.parametrize("task", ["lm", "classification", "similarity", "multiple-choice", "tagging"])
def test_checkpoint_is_what_train_starts_from(task, tmp_path):
    rows, settings = tiny.task_rows(task), SETTINGS | {"deduplicate_validation": False}
    run_config = resolve_run_config(get_task(task), DataSource(rows), DataSource(rows), "lstm", None, settings)
    components = run_config.prepare(tmp_path)
    directory = ours.create_checkpoint(task, tmp_path / "start", "lstm", rows, **settings)
    model = get_task(task).auto_class.from_pretrained(directory)
    assert_close(model.base_model.state_dict(), components.model.base_model.state_dict())
    assert model.config.id2label == components.model.config.id2label
    assert ours.load_tokenizer(directory)("the soup", "was") == components.tokenizer("the soup", "was")
    assert not [name for name in load_file(directory / "model.safetensors") if name.startswith("score")]


@pytest.mark.parametrize("task", ["classification", "similarity", "multiple-choice", "tagging", "summarization"])
def test_upstream_checkpoint_needs_no_data(task, tmp_path):
    upstream = save_upstream_gpt(tmp_path / "upstream")
    init(task, tmp_path / "start", str(tmp_path / "upstream"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "start")
    model = get_task(task).auto_class.from_pretrained(tmp_path / "start")
    assert_close(model.get_input_embeddings().weight[: upstream.config.vocab_size], upstream.lm_head.weight)
    assert model.config.vocab_size == len(tokenizer) and model.config.task_format == task
    assert set(tokenizer.encode("a", "b")) > set(model.config.control_token_ids)
    assert len(tokenizer.encode("a " * 99, truncation=True)) == {"tagging": 32, "similarity": 63}.get(task, 64)


def test_pooled_head_starts_as_in_train(tmp_path):
    source, base = DataSource(tiny.reviews()), STORED / "lm-gpt1"
    settings = {"deduplicate_validation": False, "pool_layers": True}
    run_config = resolve_run_config(get_task("classification"), source, source, base, None, settings)
    directory = ours.create_checkpoint("classification", tmp_path / "start", base, source.data, **settings)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    assert_close(model.state_dict(), run_config.prepare(tmp_path).model.state_dict())


@pytest.mark.parametrize(("task", "name"), [("translation", "translation-lstm"), ("captioning", "captioning-resnet")])
def test_trained_decoder_keeps_its_weights(task, name, tmp_path):
    directory = ours.create_checkpoint(task, tmp_path, STORED / name)
    assert_close(ours.load_model(directory).state_dict(), ours.load_model(STORED / name).state_dict())


def test_model_init_and_resume_work_with_any_label_count(tmp_path):
    directory = ours.create_checkpoint("classification", tmp_path / "start", "gru", tiny.reviews(), **SETTINGS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    rows = [{**tokenizer(row["text"]), "label": len(row["text"]) / 10} for row in tiny.reviews(8)]

    def train_model(name, **options):
        def create_model():
            return transformers.AutoModelForSequenceClassification.from_pretrained(directory, num_labels=1)

        arguments = transformers.TrainingArguments(tmp_path / name, max_steps=2, save_steps=1, use_cpu=True)
        trainer = transformers.Trainer(None, arguments, None, rows, model_init=create_model, processing_class=tokenizer)
        trainer.train(**options)
        return trainer.model

    model, resumed = train_model("a"), train_model("b", resume_from_checkpoint=str(tmp_path / "a" / "checkpoint-1"))
    assert model.config.problem_type == "regression"
    assert_close(resumed.state_dict(), model.state_dict())


def test_train_starts_from_checkpoint_but_predict_rejects_it(tmp_path):
    state = torch.get_rng_state()
    directory = ours.create_checkpoint("classification", tmp_path / "start", "lstm", tiny.reviews(), **SETTINGS)
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(ours.InputError, match="none of these tasks"):
        ours.predict(directory, ["the soup"])
    run = ours.train("classification", tiny.reviews(), tmp_path / "run", model=directory, max_steps=1)
    assert ours.predict(run, ["the soup"])[0]["prediction"] in tiny.MOODS


def test_invalid_arguments_write_nothing(tmp_path):
    with pytest.raises(ours.InputError, match="needs text to learn a vocabulary"):
        ours.create_checkpoint("translation", tmp_path / "new")
    with pytest.raises(ours.InputError, match=r"missing\.csv"):
        ours.create_checkpoint("classification", tmp_path / "new", "lstm", tmp_path / "missing.csv")
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(ours.InputError, match="new or empty directory"):
        ours.create_checkpoint("lm", tmp_path, STORED / "lm-lstm")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"config.json": "mine"}
