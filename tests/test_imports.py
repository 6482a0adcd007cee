"""Importing the package only registers it, and the command defers the import until its arguments are valid."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import hf_gpt1_lstm

# Runs as `python -m program`, whose package is imported while `sys.argv[0]` is "-m", as the command's is.
PROGRAM = """
import ctypes, json, os
from unittest import mock
from transformers import CONFIG_MAPPING, AutoModel
from transformers.pipelines import PIPELINE_REGISTRY

def get_state():
    return dict(os.environ), {name: repr(entry) for name, entry in PIPELINE_REGISTRY.supported_tasks.items()}

before, calls, load_library = get_state(), [], ctypes.CDLL.__getattr__
with mock.patch.object(ctypes.CDLL, "__getattr__", lambda self, name: calls.append(name) or load_library(self, name)):
    import hf_gpt1_lstm
missing_names = [name for name in hf_gpt1_lstm.__all__ if not hasattr(hf_gpt1_lstm, name)]
print(json.dumps([before, get_state(), calls, missing_names, "lstm" in CONFIG_MAPPING]))
"""


def run_python(directory, *arguments):
    environment = {"PYTHONPATH": str(Path(hf_gpt1_lstm.__file__).parents[1]), "HOME": str(directory)}
    environment |= {name: os.environ[name] for name in ("PATH", "SYSTEMROOT") if name in os.environ}
    return subprocess.run([sys.executable, *arguments], cwd=directory, env=environment, capture_output=True, text=True)


def test_import_registers_models_and_changes_nothing_else(tmp_path):
    (tmp_path / "program").mkdir()
    (tmp_path / "program/__init__.py").write_text(PROGRAM)
    (tmp_path / "program/__main__.py").touch()
    process = run_python(tmp_path, "-m", "program", "hf_gpt1_lstm")
    assert process.returncode == 0, process.stderr
    (environment, pipelines), (new_environment, new_pipelines), calls, missing_names, is_registered = json.loads(
        process.stdout
    )
    assert new_environment == environment and "mallopt" not in calls
    assert pipelines.items() < new_pipelines.items() and is_registered and not missing_names


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("gpt1-lstm --help", 0, "Commands:"),
        ("-m hf_gpt1_lstm train --help", 0, "tagging"),
        ("-mhf_gpt1_lstm --version", 0, hf_gpt1_lstm.__version__),
        ("-u -m hf_gpt1_lstm train lm", 2, "Missing option"),  # as torchrun starts it
        ("gpt1-lstm score model", 1, "either DATA or --text"),
    ],
)
def test_help_and_usage_errors_do_not_import_pytorch(tmp_path, arguments, status, text):
    (tmp_path / "gpt1-lstm").write_text("from hf_gpt1_lstm.cli.main import main\nmain()\n")  # as pip writes it
    process = run_python(tmp_path, "-X", "importtime", *arguments.split())
    assert process.returncode == status and text in process.stdout + process.stderr
    assert not {line.split("|")[-1].strip() for line in process.stderr.splitlines()} & {"torch", "transformers"}
