"""The training loop: model selection, input validation and resuming."""

import json
import os
import signal
import sys
from contextlib import contextmanager

import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from run_cases import load_weights, read_log
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from hf_gpt1_lstm import InputError, LSTMConfig, TrainingError, evaluate, train
from hf_gpt1_lstm.tasks import lm
from hf_gpt1_lstm.tasks.registry import TASKS
from hf_gpt1_lstm.training import checkpoints
from hf_gpt1_lstm.training.loop import TrainingStep
from hf_gpt1_lstm.training.output_directory import OutputDirectory
from hf_gpt1_lstm.training.run_config import NAMED_RECIPES, read_recipe
from hf_gpt1_lstm.training_config import merge_settings, split_settings
from hf_gpt1_lstm.utils.files import write_atomically


@pytest.fixture
def before_step(monkeypatch):
    """`before_step(n, action)` runs the action once, before the zero-based step n."""
    actions, original = {}, TrainingStep.__call__

    def run_step(self, batch, step, learning_rate):
        actions.pop(step, lambda _: None)(self)
        return original(self, batch, step, learning_rate)

    monkeypatch.setattr(TrainingStep, "__call__", run_step)
    return actions.__setitem__


def raise_memory_error(_):
    raise MemoryError


@pytest.mark.parametrize(("task", "family"), [("lm", "lstm"), ("lm", "gpt1"), ("multiple-choice", "gpt1")])
def test_crashed_run_resumes_bit_identically(task, family, tmp_path, before_step, capsys):
    settings = {"max_steps": 12, "save_steps": 5, "tokens_per_pass": 30, "average_start": 0.1, "eval_steps": 4}
    settings["device"] = "cpu"  # a GPU's reduction order is nondeterministic
    tiny.train(task, tmp_path / "uninterrupted", family, **settings)
    before_step(8, raise_memory_error)
    with pytest.raises(MemoryError):
        tiny.train(task, tmp_path / "resumed", family, **settings)
    tiny.train(task, tmp_path / "resumed", family, **settings)
    assert "Resuming from step 5." in capsys.readouterr().err
    assert_close(load_weights(tmp_path / "resumed"), load_weights(tmp_path / "uninterrupted"), atol=0, rtol=0)
    assert read_log(tmp_path / "resumed") == read_log(tmp_path / "uninterrupted")
    assert not (tmp_path / "resumed" / "checkpoints").exists()


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_checkpoint_after_current_step(signum, tmp_path, before_step):
    handler = signal.getsignal(signum)
    before_step(2, lambda _: os.kill(os.getpid(), signum))
    with pytest.raises(KeyboardInterrupt):
        tiny.train("lm", tmp_path, max_steps=9)
    assert (tmp_path / "checkpoints" / "step-3").is_dir()
    assert signal.getsignal(signum) is handler


@pytest.mark.parametrize("phase", ["micro-batches", "validation", "last validation"])
def test_signal_cancels_step_or_validation_and_resume_repeats_it(phase, tmp_path, before_step, monkeypatch):
    def send_signals(*_):
        os.kill(os.getpid(), signal.SIGINT)
        os.kill(os.getpid(), signal.SIGTERM)  # as `accelerate launch` adds

    settings = {"max_steps": 6, "eval_steps": 3, "tokens_per_pass": 16, "average_start": 0.1, "device": "cpu"}
    step = 6 if phase == "last validation" else 3
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if phase == "micro-batches":
            before_step(step, send_signals)
        else:
            before_step(
                step - 1,
                lambda _: patch.setattr(
                    lm, "compute_perplexity", lambda *_, **__: send_signals() or raise_memory_error(None)
                ),
            )
        tiny.train("lm", tmp_path / "resumed", **settings)
    assert (tmp_path / "resumed" / "checkpoints" / f"step-{step}").is_dir()
    runs = [tiny.train("lm", tmp_path / name, **settings) for name in ("resumed", "uninterrupted")]
    assert_close(*map(load_weights, runs), atol=0, rtol=0)
    assert read_log(runs[0]) == read_log(runs[1])


def test_timed_run_saves_periodically_and_resumes_with_remaining_time(tmp_path, before_step, monkeypatch):
    clock = iter(range(0, 10**6, 20))
    monkeypatch.setattr("hf_gpt1_lstm.training.loop.time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    before_step(14, raise_memory_error)
    with pytest.raises(MemoryError):
        tiny.train("lm", tmp_path, max_minutes=10)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-10"]
    assert tiny.train("lm", tmp_path, max_minutes=10).steps == 30


def test_resume_with_changed_settings_or_data_names_the_change(tmp_path, before_step):
    before_step(3, raise_memory_error)
    with pytest.raises(MemoryError):
        tiny.train("lm", tmp_path, max_steps=5, save_steps=1)
    with pytest.raises(InputError, match=r"learning_rate was 0.01 and is now 0.5"):
        tiny.train("lm", tmp_path, max_steps=5, learning_rate=0.5)
    with pytest.raises(InputError, match="the data has changed"):
        tiny.train("lm", tmp_path, data=tiny.task_rows("lm")[::-1], max_steps=5)
    assert tiny.train("lm", tmp_path, max_steps=2, overwrite=True).steps == 2


def test_resume_keeps_stored_defaults_and_rejects_omitted_setting(tmp_path, before_step, monkeypatch, capsys):
    before_step(3, raise_memory_error)
    with pytest.raises(MemoryError):
        tiny.train("lm", tmp_path, max_steps=5, save_steps=1, seed=1)
    defaults = type(TASKS["lm"]).get_defaults
    monkeypatch.setattr(type(TASKS["lm"]), "get_defaults", lambda *a: defaults(*a) | {"weight_decay": 9})
    with pytest.raises(InputError, match=r"this one: seed was 1 and is now 42\."):
        tiny.train("lm", tmp_path, max_steps=5)
    tiny.train("lm", tmp_path, max_steps=5, seed=1)
    assert "original settings: weight_decay=0.04.\nResuming from step 3." in capsys.readouterr().err


def test_non_finite_loss_raises_and_keeps_valid_checkpoints(tmp_path, before_step):
    before_step(5, lambda training_step: training_step.model.lm_head.bias.data.fill_(float("nan")))
    with pytest.raises(TrainingError, match=r"finite loss.* at step 6.*best-4"):
        tiny.train("lm", tmp_path, max_steps=9, save_steps=1, eval_steps=4)
    for name in ("best-4", "step-5"):
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoints" / name)
        assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_overflowed_weights_are_not_saved(tmp_path):
    with pytest.raises(TrainingError, match=r"Non-finite .* at step 1"):
        tiny.train("classification", tmp_path, max_steps=1, learning_rate=1e30)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "position.json"])
def test_full_disk_keeps_last_checkpoint_intact(name, tmp_path, before_step, monkeypatch):
    @contextmanager
    def write_to_full_disk(*arguments, **options):
        with write_atomically(*arguments, **options) as path:
            path.mkdir()
            (path / name).symlink_to("/dev/full")
            yield path

    before_step(3, lambda _: monkeypatch.setattr(checkpoints, "write_atomically", write_to_full_disk))
    with pytest.raises(TrainingError, match="No space left"):
        tiny.train("lm", tmp_path, max_steps=9, save_steps=2, eval_steps=9)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-2"]


def test_best_checkpoint_is_saved_instead_of_last(tmp_path, before_step):
    valid = tiny.task_rows("lm")[:9]
    before_step(10, lambda training_step: training_step.model.lm_head.bias.data.normal_(std=9))
    run = tiny.train("lm", tmp_path, valid=valid, max_steps=12, eval_steps=5, average_start=None)
    assert run.best_step == 10
    assert evaluate(run, valid)["perplexity"] == pytest.approx(run.metrics["perplexity"])


@pytest.mark.parametrize("task", ["lm", "similarity", "multiple-choice"])
def test_gradient_accumulation_matches_single_micro_batch(task, tmp_path):
    settings = {"max_steps": 3, "optimizer": "sgd", "learning_rate": 0.5, "classifier_dropout": 0}
    settings |= {"dropout": 0, "embedding_dropout": 0, "weight_dropout": 0}
    tiny.train(task, tmp_path / "one", **settings)
    tiny.train(task, tmp_path / "many", tokens_per_pass=20, **settings)
    assert_close(load_weights(tmp_path / "many"), load_weights(tmp_path / "one"))


def test_max_minutes_replaces_epochs_and_spans_schedule(tmp_path, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr("hf_gpt1_lstm.training.loop.time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    run = tiny.train("classification", tmp_path, max_minutes=4)
    learning_rates = [line["learning_rate"] for line in read_log(tmp_path) if "learning_rate" in line]
    assert 235 <= run.seconds <= 245
    assert run.steps > 60
    assert learning_rates[0] < 0.002 and max(learning_rates) > 0.009 and learning_rates[-1] < 0.0005


def test_finished_run_is_replaced_only_by_finished_overwrite(tmp_path, before_step):
    tiny.train("lm", tmp_path, max_steps=1)
    first = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(InputError, match="overwrite=True"):
        tiny.train("lm", tmp_path, max_steps=2)
    before_step(1, raise_memory_error)
    with pytest.raises(MemoryError):
        tiny.train("lm", tmp_path, max_steps=2, overwrite=True)
    with pytest.raises(InputError, match="overwrite=True"):
        tiny.train("classification", tmp_path, max_steps=2)
    assert (tmp_path / "model.safetensors").read_bytes() == first
    tiny.train("lm", tmp_path, max_steps=2, overwrite=True)
    assert (tmp_path / "model.safetensors").read_bytes() != first


def test_overwrite_removes_previous_model_files_and_keeps_user_files(tmp_path):
    tiny.train("lm", tmp_path / "used", max_steps=1, tracker="tensorboard")
    (notes := tmp_path / "used" / "notes.txt").write_text("user_data")
    (copy := tmp_path / "used" / "checkpoints" / "best-1.kept").mkdir(parents=True)
    used, new = (
        tiny.train("classification", tmp_path / n, "gpt1", max_steps=1, overwrite=True) for n in ("used", "new")
    )
    assert {path.name for path in used.out.iterdir()} - {notes.name, "checkpoints"} == {
        p.name for p in new.out.iterdir()
    }
    assert notes.exists() and copy.exists()


def test_crash_during_overwrite_leaves_no_loadable_mixed_model(tmp_path, monkeypatch):
    tiny.train("lm", tmp_path, max_steps=1)
    original_replace = type(tmp_path).replace
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(
            type(tmp_path),
            "replace",
            lambda a, b: raise_memory_error(a) if a.name == "tokenizer.json" else original_replace(a, b),
        )
        tiny.train("lm", tmp_path, data=tiny.task_rows("lm", 40), max_steps=2, overwrite=True)
    with pytest.raises(InputError, match="has not finished"):
        evaluate(tmp_path, ["text"])
    assert tiny.train("lm", tmp_path, data=tiny.task_rows("lm", 40), max_steps=2, overwrite=True).steps == 2


def test_foreign_directory_is_not_modified(tmp_path):
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(InputError, match="never overwritten"):
        tiny.train("lm", tmp_path, max_steps=1, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_concurrent_run_on_same_directory_is_rejected(tmp_path):
    with OutputDirectory(tmp_path, overwrite=False).acquire_lock(), pytest.raises(InputError, match="Another run"):
        tiny.train("lm", tmp_path, max_steps=1)


@pytest.mark.parametrize("name", NAMED_RECIPES)
def test_named_recipe_trains(name, tmp_path):
    sizes = tiny.SIZES["gpt1"] | {"max_length": 32} if name == "gpt1-paper" else tiny.SIZES["lstm"]
    task, model = ("classification", "lstm") if name == "gpt1-fine-tuning" else ("lm", None)
    run = train(task, tiny.task_rows(task), tmp_path, model=model, recipe=name, max_steps=2, **sizes)
    assert run.steps == 2


def test_settings_override_recipe_and_recipe_overrides_defaults(tmp_path):
    (recipe := tmp_path / "custom.toml").write_text('model = "gru"\nhidden_size = 5\nepochs = 50\nseed = 7\n')
    train("lm", tiny.task_rows("lm"), tmp_path / "run", recipe=recipe, max_steps=1, seed=8)
    settings = json.loads((tmp_path / "run" / "run.json").read_text())["settings"]
    config = json.loads((tmp_path / "run" / "config.json").read_text())
    assert (settings["epochs"], settings["seed"], config["cell"], config["hidden_size"]) == (None, 8, "gru", 5)


@pytest.mark.parametrize("task", sorted(TASKS.keys() - {"captioning"}))  # its snippet needs an image
def test_card_has_metrics_and_runnable_snippet(trained, task, capsys):
    directory = trained(task)
    card = ModelCard.load(directory / "README.md")
    result = json.loads((directory / "run.json").read_text())["result"]
    actual = {entry.metric_type: entry.metric_value for entry in card.data.eval_results or ()}
    is_held_out = task in ("lm", "multiple-choice", "translation", "summarization")  # otherwise no evaluation results
    assert actual == pytest.approx(result["metrics"] if is_held_out else {}, abs=1e-4)
    assert ("measured on the training data" in card.text) != is_held_out
    capsys.readouterr()
    exec(card.text.split("```python")[1].split("```")[0], {"name": directory})
    assert capsys.readouterr().out


def test_saved_files_omit_local_paths_and_escape_file_names(tmp_path):
    (file := tmp_path / "<b>[a](b).txt").write_text("\n".join(tiny.task_rows("lm")))
    run = train("lm", file, tmp_path / "run", model=tiny.train("lm", tmp_path / "first", max_steps=1), max_steps=1)
    for path in run.out.iterdir():
        assert str(tmp_path.parent).encode() not in path.read_bytes(), path.name
    assert r"\<b\>\[a\](b).txt" in ModelCard.load(run.out / "README.md").text


def test_corrupt_or_mismatched_weights_file_raises(trained, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(trained("lm"))
    model.save_pretrained(tmp_path, state_dict={"lm_head.bias": torch.zeros(model.config.vocab_size)})
    with pytest.raises(InputError, match="do not fit"):
        evaluate(tmp_path, ["text"])
    (tmp_path / "model.safetensors").write_bytes((trained("lm") / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(InputError, match="cannot be read"):
        evaluate(tmp_path, ["text"])


def test_ptb_best_recipe_equals_defaults():
    recipe = read_recipe("ptb-best")
    model_source = TASKS[recipe.pop("task")].resolve_model_source(recipe.pop("model"))
    defaults = TASKS["lm"].get_defaults(model_source)
    settings, fields = split_settings(merge_settings(defaults, recipe), model_source.get_config_types())
    assert settings == split_settings(merge_settings(defaults, {"max_minutes": 20}), {})[0]
    assert fields.items() <= LSTMConfig(**model_source.get_default_model_size(929_589)).to_dict().items()


def test_tensorboard_has_each_step_of_resumed_run_once(tmp_path, before_step):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {"max_steps": 12, "save_steps": 5, "eval_steps": 2, "tracker": "tensorboard", "lm_coef": 0.5}
    before_step(9, raise_memory_error)
    with pytest.raises(MemoryError):
        tiny.train("classification", tmp_path, **settings)
    tiny.train("classification", tmp_path, **settings)
    events = EventAccumulator(str(tmp_path / "trackers" / "hf-gpt1-lstm")).Reload()
    for name in ("loss", "task_loss", "lm_loss", "learning_rate", "valid_accuracy"):
        logged = [(line["step"], pytest.approx(line[name])) for line in read_log(tmp_path) if name in line]
        assert [(event.step, event.value) for event in events.Scalars(name)] == logged
        assert len(logged) >= 6


@pytest.mark.parametrize(
    ("tracker", "message"),
    [("tensorboard", r"pip install .*\[tensorboard\]"), ("tensorbord", "Did you mean"), ("aim", "not installed")],
)
def test_missing_tracker_raises(tracker, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    monkeypatch.setattr("accelerate.tracking.get_available_trackers", list)
    with pytest.raises(InputError, match=message):
        tiny.train("lm", tmp_path, max_steps=1, tracker=tracker)
