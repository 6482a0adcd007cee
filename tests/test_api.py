"""The public functions: their arguments, their messages, and the process state around them."""

import ast
import logging
import os
import random
import re
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.utils.messages import IS_COMMAND_LINE, format_argument, format_setting

TEXTS = ["the soup was great", "the film was dull"]
PACKAGE = Path(ours.__file__).parent


@pytest.mark.parametrize("function", [ours.score, ours.iter_scores, ours.rank])
@pytest.mark.parametrize("container", ["str", "path", "frame", "series", "iterator", "dicts"])
def test_scoring_functions_accept_any_data(trained, tmp_path, function, container):
    (path := tmp_path / "my texts.txt").write_text("\n".join(TEXTS), encoding="utf-16")
    frame = pd.DataFrame({"id": [1, 2], "text": TEXTS})
    containers = {"str": str(path), "path": path, "frame": frame, "series": frame.text, "iterator": iter(TEXTS)}
    data = containers.get(container, frame.to_dict("records"))
    expected = [(score.text, score.logprob) for score in function(trained("lm"), None, TEXTS)]
    assert [(score.text, score.logprob) for score in function(trained("lm"), None, data, encoding="utf-16")] == expected


def test_score_reads_string_as_text_unless_it_is_a_path(trained, tmp_path, monkeypatch):
    model = ours.load_model(trained("lm"))
    monkeypatch.chdir(tmp_path)
    Path("wiki").mkdir()
    Path("wiki/a.txt").write_text("the soup")
    for text in ("the soup was great.", "U.S.", "Amazon.com", "and/or", "24/7", "-", ""):
        assert [score.text for score in ours.score(model, None, text)] == [text]
    for path in ("./wiki", "wiki/a.txt", Path("wiki")):
        assert [score.text for score in ours.score(model, None, path)] == ["the soup"]
    for ambiguous in ("wiki", "wiki/b", "sentences.txt", "my sentences.csv", "./data/sentences", "a.xlsx@test"):
        with pytest.raises(ours.InputError, match="as text, pass a list"):
            ours.score(model, None, ambiguous)


@pytest.mark.parametrize("load", [ours.load_model, ours.LSTMForSequenceClassification.from_pretrained])
def test_loaded_model_survives_the_loss_of_its_directory(trained, tmp_path, load):
    directory = shutil.copytree(trained("classification"), tmp_path / "model")
    model = load(directory)
    for path in directory.iterdir():
        path.write_bytes(bytes(path.stat().st_size))  # in place, which a memory map would see
    assert ours.predict(model, TEXTS) == ours.predict(trained("classification"), TEXTS)


def get_process_state():
    loggers = [logging.getLogger(name) for name in ("", "transformers", "datasets", "hf_gpt1_lstm")]
    return {
        "rng": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "warning filters": list(warnings.filters),
        "log levels": [logging.root.manager.disable, *(logger.level for logger in loggers)],
        "progress bars": transformers.logging.is_progress_bar_enabled(),
        "environment": dict(os.environ),
        "torch": (torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()),
    }


def test_concurrent_calls_give_sequential_results_and_restore_process_state(trained, tmp_path):
    classifier, translator, language_model = map(trained, ("classification", "translation", "lm"))
    shared_classifier, shared_language_model = ours.load_model(classifier).train(), ours.load_model(language_model)
    output_directories = (tmp_path / str(index) for index in range(100))
    calls = [
        lambda: ours.predict(classifier, TEXTS),
        lambda: ours.predict(shared_classifier, TEXTS),
        lambda: ours.evaluate(shared_classifier, tiny.reviews()),
        lambda: ours.evaluate(translator, tiny.task_rows("translation", 4)),
        lambda: ours.score(shared_language_model, None, TEXTS, per="word"),
        lambda: ours.generate(shared_language_model, "the", temperature=2.0, seed=1, max_new_tokens=8),
        lambda: tiny.train("lm", next(output_directories), max_steps=3).metrics,
    ]
    expected = [call() for call in calls]  # also imports the libraries that add warning filters
    state = get_process_state()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: call(), calls * 3)) == expected * 3
    assert get_process_state() == state
    assert all(module.training for module in shared_classifier.modules())


def test_arguments_are_spelled_for_the_interface_in_use():
    def format_examples():
        columns, overwrite = format_argument("columns", {"text": "NAME"}), format_argument("overwrite", True)
        return [columns, overwrite, format_argument("label_base"), format_setting("vocabulary", "bpe")]

    assert format_examples() == ["columns={'text': 'NAME'}", "overwrite=True", "`label_base`", "vocabulary='bpe'"]
    with IS_COMMAND_LINE.set(True):
        assert format_examples() == ["--column text=NAME", "--overwrite", "--label-base", "--set vocabulary=bpe"]


def test_messages_outside_the_command_contain_no_flag():
    flag = re.compile(r"(?<![\w-])--(set|column|encoding|out|output|overwrite|model|valid|train|push|text|plots)\b")
    matches = []
    for path in PACKAGE.rglob("*.py"):
        if path.parent.name != "cli" and path.name != "messages.py":
            nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            strings = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
            matches += [f"{path.name}:{node.lineno}" for node in strings if flag.search(str(node.value))]
    assert matches == []
