"""Exported files, run by onnxruntime at other shapes than the traced one, against unbatched rows in PyTorch."""

import json
import random
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import tiny
import torch
from tokenizers import Tokenizer
from transformers import AutoTokenizer
from typer import Typer
from typer.testing import CliRunner

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.cli.commands import export as export_command
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.exporters import onnx as onnx_exporter
from hf_gpt1_lstm.exporters import onnx_graphs
from hf_gpt1_lstm.exporters.onnx import export
from hf_gpt1_lstm.models.quantization import quantize_model

onnxruntime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/fixtures/format-1"


def export_session(model, directory):
    path = export(model, directory / "tiny.onnx").path
    onnx.checker.check_model(path, full_check=True)
    content = path.read_bytes()
    assert not any(str(part).encode() in content for part in (ROOT, directory, "site-packages", ".py"))
    return onnxruntime.InferenceSession(path)


def to_numpy(batch):
    return {name: tensor.numpy() for name, tensor in batch.items()}


@torch.no_grad()
def compute_row_logits(model, row):
    return model(torch.tensor([row])).logits[0].numpy()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_language_model_graph_continues_from_state(family, tmp_path):
    model = tiny.model(family, "ForCausalLM")
    session, rng = export_session(model, tmp_path), random.Random(0)
    state_inputs = session.get_inputs()[2:]
    for _ in range(25):
        batch = rng.choice([1, 1, 3, 7])
        sizes = {"batch": batch, "past_length": 0}
        state = [np.zeros([sizes.get(axis, axis) for axis in node.shape], np.float32) for node in state_inputs]
        history, mask = [[] for _ in range(batch)], np.zeros((batch, 0), np.int64)
        for max_length in (rng.choice([1, 30]), 1, 1, 6):
            rows = [tiny.words(rng, max_length) for _ in range(batch)]  # some are empty: all padding
            chunk = to_numpy(tiny.pad(rows, rng.choice(["left", "right"]), max(1, *map(len, rows))))
            mask = np.concatenate([mask, chunk["attention_mask"]], axis=1)
            past = {node.name: value for node, value in zip(state_inputs, state, strict=True)}
            logits, *state = session.run(None, chunk | {"attention_mask": mask} | past)
            for index, row in enumerate(rows):
                history[index] += row
                if row:
                    is_token = chunk["attention_mask"][index] > 0
                    assert_close(logits[index, is_token], compute_row_logits(model, history[index])[-len(row) :])


REGRESSION = {"num_labels": 1, "score_mean": 30.0, "score_std": 7.0}


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gpt1", {"task_format": "similarity", **REGRESSION}),
        ("gru", {"task_format": "similarity", "similarity_pooling": "concat"}),
        ("lstm", {"num_labels": 3, "tie_word_embeddings": False}),
    ],
)
def test_classifier_graph_handles_padded_batches(family, fields, tmp_path):
    model = tiny.model(family, "ForSequenceClassification", **fields)
    session = export_session(model, tmp_path)
    for seed, (count, max_length, side) in enumerate(
        [(1, 0, "right"), (1, 20, "left"), (6, 20, "right"), (4, 3, "left")]
    ):
        rows = tiny.pairs(seed, count, max_length)
        assert_close(
            session.run(None, to_numpy(tiny.pad(rows, side)))[0], [compute_row_logits(model, row) for row in rows]
        )


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_multiple_choice_graph_ignores_masked_options(family, tmp_path):
    model = tiny.model(family, "ForMultipleChoice")
    session = export_session(model, tmp_path)
    for count, side in [(1, "right"), (7, "right"), (5, "left")]:
        questions = tiny.questions(count, count, 15)
        actual = torch.from_numpy(session.run(None, to_numpy(tiny.pad_options(questions, side)))[0])
        for logits, options in zip(actual, questions, strict=True):
            assert_close(logits[: len(options)], [compute_row_logits(model, [row])[0] for row in options])
            assert not logits.softmax(0)[len(options) :].any()


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_tagger_graph_reads_twice_across_padding(family, tmp_path):
    model = tiny.model(family, "ForTokenClassification", num_labels=4)
    session = export_session(model, tmp_path)
    for rows, side in [([[3]], "right"), (tiny.pairs(0, 6, 15), "right"), (tiny.pairs(1, 4), "left")]:
        batch = to_numpy(tiny.pad(rows, side))
        for logits, is_token, row in zip(session.run(None, batch)[0], batch["attention_mask"], rows, strict=True):
            assert_close(logits[is_token > 0], compute_row_logits(model, row))


def test_int8_graph_is_smaller_and_close_to_fp32_model(tmp_path):
    model = tiny.model("gpt1", "ForCausalLM", vocab_size=4000, n_embd=64, n_layer=1, initializer_range=0.05)
    path = export(model, tmp_path / "tiny.onnx", precision="int8").path
    onnx.checker.check_model(path, full_check=True)
    assert path.stat().st_size < 0.35 * 4 * model.num_parameters()
    session, rows = onnxruntime.InferenceSession(path), tiny.pairs(0, 5, 9)
    state = {node.name: np.zeros((5, 2, 0, 32), np.float32) for node in session.get_inputs()[2:]}
    for logits, row in zip(session.run(None, to_numpy(tiny.pad(rows)) | state)[0], rows, strict=True):
        expected = compute_row_logits(model, row)
        assert 0 < np.abs(logits[: len(expected)] - expected).max() < 0.03 * max(1, np.abs(expected).max())


def test_int8_export_rejects_inaccurate_graph(tmp_path, monkeypatch):
    monkeypatch.setitem(onnx_exporter.TOLERANCES, "int8", 1e-9)
    with pytest.raises(InputError, match="precision='fp32'"):
        export(STORED / "lm-lstm", tmp_path / "out", precision="int8")
    with pytest.raises(InputError, match="must be 'fp32' or 'int8'"):
        export(STORED / "lm-lstm", tmp_path / "out", precision="bf16")
    assert not [*tmp_path.iterdir()]


def test_export_command_writes_self_contained_directory(tmp_path, tmp_path_factory, capfd, recwarn):
    app, out, stored = Typer(), tmp_path / "new" / "a directory", tmp_path_factory.mktemp("model")
    ours.load_model(STORED / "classification-lstm").save_pretrained(stored)  # with its code
    ours.load_tokenizer(STORED / "classification-lstm").save_pretrained(stored)
    capfd.readouterr()
    app.command()(export_command)
    result = CliRunner().invoke(app, [str(stored), str(out)], catch_exceptions=False)
    assert result.stdout == "" and result.stderr.startswith("Saved") and result.stderr.count("\n") == 1
    assert capfd.readouterr() == ("", "") and not recwarn.list
    files = sorted(path for path in tmp_path.rglob("*") if path not in (out, out.parent))
    assert [path.name for path in files] == ["config.json", "model.onnx", "tokenizer.json", "tokenizer_config.json"]
    assert not any(str(ROOT).encode() in path.read_bytes() for path in files)
    assert "auto_map" not in json.loads((out / "config.json").read_bytes())

    ids = np.array([Tokenizer.from_file(str(out / "tokenizer.json")).encode("the soup was dull").ids])
    session = onnxruntime.InferenceSession(out / "model.onnx")
    logits = session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0][0]
    names = json.loads((out / "config.json").read_text())["id2label"]
    expected = ours.predict(stored, ["the soup was dull"])[0]["probabilities"]
    assert_close(torch.from_numpy(logits).softmax(0), [expected[name] for name in names.values()])


def test_overwrite_replaces_graph_without_modifying_model(tmp_path):
    model = tiny.model("rnn", "ForTokenClassification", read_twice=False).double().train()
    path = export(STORED / "lm-lstm", tmp_path / "tiny.ONNX").path
    with pytest.raises(InputError, match="overwrite=True"):
        export(model, path)
    assert export(model, path, overwrite=True).error < 1e-5
    assert [*tmp_path.iterdir()] == [path] and onnxruntime.InferenceSession(path)
    assert model.training and model.dtype == torch.float64 and isinstance(model.rnn.layers[0], torch.nn.RNN)


def test_export_never_writes_incorrect_graph(tmp_path, monkeypatch):
    expected = (path := export(STORED / "lm-lstm", tmp_path / "tiny.onnx").path).read_bytes()
    monkeypatch.setitem(onnx_graphs.OPERATORS, "gru", ("GRU", [0, 1, 2], {}))
    with pytest.raises(InputError, match="differ from PyTorch's"):
        export(tiny.model("gru", "ForCausalLM"), path, overwrite=True)
    assert [*tmp_path.iterdir()] == [path] and path.read_bytes() == expected


@pytest.mark.parametrize(
    ("user_file", "out", "message"),
    [
        ("a.onnx", "a.onnx", "not an unedited earlier export"),
        ("a/model.onnx", "a", "not an unedited earlier export"),
        ("a/tokenizer.json", "a", "not an unedited earlier export"),
        ("a", "a", "is a file, not a directory"),
        ("a", "a/b/c.onnx", "Cannot write"),
        ("a.onnx/notes", "a.onnx", "not an unedited earlier export"),
    ],
)
def test_export_keeps_user_files(user_file, out, message, tmp_path):
    (tmp_path / user_file).parent.mkdir(exist_ok=True)
    (tmp_path / user_file).write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(InputError, match=message):
        export(STORED / "lm-lstm", tmp_path / out, overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before and (tmp_path / user_file).read_text() == "mine"


def test_overwrite_replaces_only_unedited_export(tmp_path):
    for name in ("lm-lstm", "classification-lstm"):
        export(STORED / name, tmp_path, overwrite=True)
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(InputError, match=r"config\.json exists, and is not"):
        export(STORED / "lm-lstm", tmp_path, overwrite=True)


@pytest.mark.parametrize("task", ["classification", "entailment"])
def test_exported_tokenizer_truncates_like_predict(task, tmp_path):
    run = tiny.train(task, tmp_path / "model", "gpt1", max_steps=20, max_length=12)
    session = onnxruntime.InferenceSession(export(run, tmp_path / "out").path)
    row = ("the soup was dull " * 3 + "the film was great " * 40, "the film was dull " * 2)[
        : 1 + (task == "entailment")
    ]
    ids = Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")).encode(*row).ids
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(*row, truncation=True)["input_ids"] == ids
    logits = session.run(None, {"input_ids": np.array([ids]), "attention_mask": np.ones((1, 12), np.int64)})[0][0]
    expected = ours.predict(run, [row if task == "entailment" else row[0]])[0]["probabilities"]
    assert_close(torch.from_numpy(logits).softmax(0), [*expected.values()])


def run_documented_encoder(name, directory, *arguments):
    """The exported graph's logits for the rows from the function `name` of docs/export.md."""
    source = (ROOT / "docs/export.md").read_text(encoding="utf-8").split("```python\n")[1].split("```")[0]
    exec(source, namespace := {})
    rows = namespace[name](directory, *arguments)
    batch = tiny.pad_options([rows]) if name == "encode_question" else tiny.pad(rows)
    return rows, onnxruntime.InferenceSession(directory / "model.onnx").run(None, to_numpy(batch))[0]


def test_documented_question_encoding_matches_predict(tmp_path):
    run = tiny.train("multiple-choice", tmp_path / "model", "gpt1", max_steps=10, max_length=12)
    export(run, tmp_path / "out")
    rng, vocabulary = random.Random(0), ["the", "was", "great", "dull", *tiny.THINGS]
    for context_length, shared_length, option_length in [(2, 0, 2), (30, 0, 3), (30, 8, 3), (1, 0, 20), (30, 2, 20)]:
        context, prefix = (rng.choices(vocabulary, k=length) for length in (context_length, shared_length))
        options = [" ".join(prefix + rng.choices(vocabulary, k=length)) for length in (1, option_length)]
        _, logits = run_documented_encoder("encode_question", tmp_path / "out", " ".join(context), options)
        [expected] = ours.predict(run, [(" ".join(context), options)])
        assert_close(torch.from_numpy(logits[0]).softmax(0), expected["probabilities"])


def test_documented_sentence_encoding_matches_predict(tmp_path):
    data = [{"tokens": row["text"].split(), "tags": [row["label"], "noun", "verb", "adj"]} for row in tiny.reviews()]
    run = tiny.train("tagging", tmp_path / "model", data=data, max_steps=20, max_length=9)
    export(run, tmp_path / "out")
    words = random.Random(0).choices(["the", "was", "great", "dull", *tiny.THINGS], k=38)
    rows, logits = run_documented_encoder("encode_sentence", tmp_path / "out", " ".join(words))
    tag_ids = np.concatenate([logits[index, 1 : len(row) - 1] for index, row in enumerate(rows)]).argmax(axis=1)
    tag_names = json.loads((tmp_path / "out/config.json").read_bytes())["id2label"]
    expected = ours.predict(run, [words])[0]["prediction"]
    assert [tag_names[str(index)] for index in tag_ids] == expected and len({*expected}) > 1


def test_export_reports_python_without_onnxruntime(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_exporter, "sys", SimpleNamespace(version_info=(3, 15)))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r"no build for Python 3\.15"):
        export(STORED / "lm-lstm", tmp_path)


def test_export_rejects_model_directory_as_output(tmp_path):
    directory = shutil.copytree(STORED / "lm-lstm", tmp_path / "model")
    with pytest.raises(InputError, match="holds a model"):
        export(directory, directory, overwrite=True)


@pytest.mark.parametrize(
    "model", [STORED / "translation-lstm", STORED / "captioning-resnet", tiny.model("gpt1", "Model")]
)
def test_export_rejects_unsupported_models(model, tmp_path):
    with pytest.raises(InputError, match="cannot be exported"):
        export(model, tmp_path / "out")
    assert not [*tmp_path.iterdir()]


def test_export_rejects_int8_weights_and_adapters(tmp_path):
    model = tiny.model("gpt1", "ForCausalLM", vocab_size=4096)
    quantize_model(model)
    with pytest.raises(InputError, match="int8"):
        export(model, tmp_path / "model.onnx")
    lora = peft.LoraConfig(target_modules=[], target_parameters=["weight_ih_l0"])
    adapted = peft.get_peft_model(tiny.model("lstm", "ForCausalLM"), lora)
    for model in (adapted, adapted.get_base_model()):
        with pytest.raises(InputError, match="merge_and_unload"):
            export(model, tmp_path / "model.onnx")
    assert export(adapted.merge_and_unload(), tmp_path / "model.onnx").path.is_file()


def test_export_rejects_model_over_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_exporter, "MAX_MODEL_BYTES", 100)
    with pytest.raises(InputError, match="less than 2 GiB"):
        export(STORED / "lm-lstm", tmp_path / "out")


def test_missing_extra_is_reported(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match=r"pip install .*\[onnx\]"):
        export(STORED / "lm-lstm", tmp_path / "out")


def test_documented_decoding_loop_matches_generate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    export(STORED / "lm-lstm", "exported")
    example = (ROOT / "docs/export.md").read_text(encoding="utf-8").split("```python\n")[-2].split("```")[0]
    exec(example, names := {})
    model = ours.LSTMForCausalLM.from_pretrained(STORED / "lm-lstm")
    expected = model.generate(torch.tensor([names["ids"][:-20]]), max_new_tokens=20, do_sample=False, eos_token_id=None)
    assert names["ids"] == expected[0].tolist() and capsys.readouterr().out.strip()


@pytest.mark.slow
def test_export_released_gpt1(tmp_path):
    assert export("openai-community/openai-gpt", tmp_path).error < 1e-3
