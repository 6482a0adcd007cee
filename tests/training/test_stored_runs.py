"""Unfinished runs and recipes that a release stored. Never regenerate these fixtures: add new ones beside them."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from run_cases import load_weights
from safetensors.torch import load_file
from torch.testing import assert_close

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.tasks.registry import TASKS
from hf_gpt1_lstm.training.run_config import read_recipe

FIXTURES = Path(__file__).parents[1] / "fixtures"
UNFINISHED = sorted(path.parent for path in FIXTURES.glob("*/*/command.json"))
TOLERANCES = {"atol": 1e-4, "rtol": 1e-3}  # rounding differs between machines


def resume_fixture(fixture, out, corrupt=lambda checkpoint: None, **overrides):
    shutil.copytree(fixture, out)
    corrupt(out / "checkpoints" / "step-4")
    return ours.train(out=out, **json.loads((fixture / "command.json").read_bytes())["arguments"] | overrides)


@pytest.mark.parametrize("fixture", UNFINISHED, ids=lambda directory: f"{directory.parent.name}/{directory.name}")
def test_stored_checkpoint_resumes_to_stored_weights(fixture, tmp_path, capsys):
    run, stored = resume_fixture(fixture, tmp_path / "run"), json.loads((fixture / "command.json").read_bytes())
    assert f"Resuming from step {stored['resumes_from']}." in capsys.readouterr().err
    assert {name: run.metrics[name] for name in stored["metrics"]} == pytest.approx(stored["metrics"], rel=1e-4)
    # Attention ignores its keys' bias, so its gradient is rounding noise, which Adam amplifies.
    actual, expected = (
        {name: tensor for name, tensor in state_dict.items() if "c_attn.bias" not in name}
        for state_dict in (load_weights(run), load_file(fixture / "unbroken.safetensors"))
    )
    assert_close(actual, expected, **TOLERANCES)


def test_stored_run_keeps_settings_after_default_changes(tmp_path, monkeypatch, capsys):
    fixture, defaults = FIXTURES / "format-1/unfinished-lm-lstm", type(TASKS["lm"]).get_defaults
    monkeypatch.setattr(
        type(TASKS["lm"]), "get_defaults", lambda *a: defaults(*a) | {"weight_decay": 9, "warmup_steps": 7}
    )
    assert_close(
        load_weights(resume_fixture(fixture, tmp_path / "run")),
        load_file(fixture / "unbroken.safetensors"),
        **TOLERANCES,
    )
    assert "original settings: weight_decay=0.04, warmup_steps=0, " in capsys.readouterr().err
    with pytest.raises(ours.InputError, match="seed was 42 and is now 1"):
        resume_fixture(fixture, tmp_path / "other", seed=1)


def test_restarted_stored_language_model_has_pad_token(tmp_path):
    run = resume_fixture(FIXTURES / "format-1/unfinished-lm-lstm", tmp_path / "run", max_steps=1, overwrite=True)
    tokenizer = ours.load_tokenizer(run.out)
    assert tokenizer.pad_token != tokenizer.unk_token
    assert json.loads((run.out / "run.json").read_bytes())["summary"]["vocabulary entries"] == len(tokenizer)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "training.safetensors", "position.json"])
def test_truncated_checkpoint_raises(name, tmp_path):
    with pytest.raises(ours.TrainingError, match=r"step-4 is corrupt"):
        resume_fixture(
            UNFINISHED[0], tmp_path / "run", lambda path: (path / name).write_bytes((path / name).read_bytes()[:-9])
        )


def test_newer_checkpoint_format_is_rejected(tmp_path):
    with pytest.raises(ours.InputError, match="Upgrade"):
        resume_fixture(
            UNFINISHED[0], tmp_path / "run", lambda path: (path / "position.json").write_text('{"format_version":2}')
        )


@pytest.mark.parametrize("recipe", sorted(FIXTURES.glob("*/recipe.toml")), ids=lambda path: path.parent.name)
def test_stored_recipe_trains_and_is_recorded_without_directory(recipe, tmp_path):
    ours.train("lm", tiny.task_rows("lm"), tmp_path, recipe=recipe, max_steps=1, embedding_size=8, hidden_size=8)
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["recipe"], record["settings"]["optimizer"]) == ("recipe.toml", "sgd")


def test_recipe_format_version_may_be_quoted_and_newer_is_rejected(tmp_path):
    (recipe := tmp_path / "custom.toml").write_text('format_version = "1"\nseed = 7')
    assert read_recipe(recipe) == {"seed": 7}
    recipe.write_text("format_version = 2")
    with pytest.raises(ours.InputError, match="Upgrade"):
        read_recipe(recipe)


def test_code_files_of_release_0_2_0_are_removed_without_backup(tmp_path):
    def add_legacy_code(checkpoint):
        (checkpoint / "heads.py").write_text("")

    out = resume_fixture(UNFINISHED[0], tmp_path / "run", add_legacy_code).out
    assert not (out / "checkpoints").exists()

    record = json.loads((out / "run.json").read_bytes())
    del record["digests"]
    add_legacy_code(out)
    (out / "run.json").write_text(json.dumps(record | {"files": [*record["files"], "heads.py"]}))
    tiny.train("lm", out, max_steps=1, overwrite=True)
    assert not list(out.glob("heads.py*"))
