"""A new task is one class and one registry entry."""

import pytest
import tiny

from hf_gpt1_lstm import evaluate, load_model, predict
from hf_gpt1_lstm.data.columns import FieldSpec
from hf_gpt1_lstm.tasks import registry
from hf_gpt1_lstm.tasks.base import Task
from hf_gpt1_lstm.tasks.classification import Classification


class Relevance(Classification):
    name = "relevance"
    inputs = (FieldSpec("query"), FieldSpec("passage", aliases=("document",)))
    usage = 'print(hf_gpt1_lstm.predict(name, [("A query.", "A passage.")]))'


def test_registered_subclass_trains_evaluates_and_predicts(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "REGISTRY", (*registry.REGISTRY, Relevance()))
    monkeypatch.setitem(registry.TASKS, Relevance.name, Relevance())
    rows = [{"query": "good", "document": row["text"], "label": row["label"]} for row in tiny.reviews()]
    run = tiny.train("relevance", tmp_path, data=rows, max_steps=60, eval_steps=60)
    assert load_model(run).config.task_format == "relevance"
    assert evaluate(run, rows)["accuracy"] > 0.9
    assert predict(run, [("good", "the soup was great")])[0]["prediction"] == "good"


@pytest.mark.parametrize("task_class", [type(task) for task in registry.REGISTRY])
def test_no_task_overrides_the_shared_sequences(task_class):
    assert (task_class.prepare, task_class.evaluate, task_class.predict) == (Task.prepare, Task.evaluate, Task.predict)
