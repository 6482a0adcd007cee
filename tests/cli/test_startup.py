import builtins
import subprocess
import sys

import pytest
import torch

from hf_gpt1_lstm.cli import startup

PROGRAM = """
import atexit, runpy, sys, threading
with runpy.run_path(sys.argv[1])["skip_interpreter_teardown"]():
    atexit.register(print, "handler")
    threading.Timer(0.02, print, ["thread"]).start()
    exec(sys.argv[2])
"""


@pytest.mark.parametrize("statement", ["pass", "sys.exit()", "sys.exit(3)", "sys.exit('message')", "1 / 0"])
def test_exit_without_teardown_keeps_status_output_threads_and_handlers(statement):
    arguments = [sys.executable, "-I", "-S", "-c", PROGRAM, startup.__file__, statement]
    process = subprocess.run(arguments, capture_output=True, text=True)
    expected = subprocess.run([*arguments[:4], f"import sys; {statement}"], capture_output=True, text=True)
    assert process.returncode == expected.returncode
    assert process.stderr.splitlines()[-1:] == expected.stderr.splitlines()[-1:]
    assert process.stdout.split() == ["thread", "handler"]


def test_deferred_names_resolve_on_use_and_imports_are_restored(monkeypatch):
    compiler, import_function, namespace = torch._dynamo, builtins.__import__, {"__name__": "transformers.loss"}
    monkeypatch.delattr(torch, "_dynamo")
    with startup.defer_imports():
        exec("from scipy.optimize import linear_sum_assignment", namespace)
        assert torch.compiler.disable(len) is torch.compiler.disable(recursive=False)(len) is len
        assert torch._dynamo.config is compiler.config
    assert builtins.__import__ is import_function and torch._dynamo is compiler
    assert namespace["linear_sum_assignment"]([[2, 1], [1, 2]])[1].tolist() == [1, 0]
