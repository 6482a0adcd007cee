"""The `gpt1-lstm` command: arguments in, text out."""

import sys
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hf_gpt1_lstm.cli import startup

IS_COMMAND_PROCESS = "hf_gpt1_lstm.api" not in sys.modules  # in any other process, the package has imported it


@cache
def load_api() -> ModuleType:
    """Import `api`, and with it PyTorch, and tune this process before its first tensor."""
    if IS_COMMAND_PROCESS:
        may_compile = sys.argv[1] in startup.COMPILING_COMMANDS
        with startup.suspend_garbage_collection(), nullcontext() if may_compile else startup.defer_imports():
            import_module("hf_gpt1_lstm.api")
    module = import_module("hf_gpt1_lstm.api")
    module.tune_allocator()
    return module


class LazyApi:
    """Defers `load_api` to the first use, so that --help and usage errors are immediate."""

    def __getattr__(self, name: str) -> Any:
        return getattr(load_api(), name)


if TYPE_CHECKING:
    from hf_gpt1_lstm import api
else:
    api = LazyApi()
