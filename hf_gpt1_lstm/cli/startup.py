"""Shorter start-up and exit. Both change the whole interpreter, so only the command's own process uses them."""

import atexit
import builtins
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

COMPILING_COMMANDS = ("train", "export")  # they may run PyTorch's compiler, which must then see its decorators
# The `from MODULE import NAME` statements by which transformers loads its object detection losses and flex attention
DEFERRED_IMPORTS = {
    ("scipy.optimize", "linear_sum_assignment"),
    ("torch._dynamo._trace_wrapped_higher_order_op", "TransformGetItemToIndex"),
}


class DeferredCompiler:
    """A placeholder for `torch._dynamo`. The decorators have no effect in eager mode; other names import it."""

    def disable(self, function: Callable | None = None, *args: Any, **kwargs: Any) -> Callable:
        return function or self.disable  # without `function`, the call is a decorator factory

    allow_in_graph = assume_constant_result = disable

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("torch._dynamo"), name)


def call_function(module_name: str, function_name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(import_module(module_name), function_name)(*args, **kwargs)


@contextmanager
def defer_imports() -> Iterator[None]:
    """Within the block, `DEFERRED_IMPORTS` and the compiler's decorators load no module. Other imports run as usual.

    Python 3.15's lazy imports would not suffice, since applying a decorator resolves its import.
    """
    torch, import_eagerly = import_module("torch"), builtins.__import__

    def import_lazily(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if name == "torch._dynamo" and not fromlist:
            return torch
        if fromlist and (name, *fromlist) in DEFERRED_IMPORTS and globals["__name__"].startswith("transformers."):
            return SimpleNamespace({fromlist[0]: partial(call_function, name, fromlist[0])})
        return import_eagerly(name, globals, locals, fromlist, level)

    vars(torch).setdefault("_dynamo", DeferredCompiler())
    builtins.__import__ = import_lazily
    try:
        yield
    finally:
        builtins.__import__ = import_eagerly
        if isinstance(torch._dynamo, DeferredCompiler):
            del torch._dynamo  # PyTorch imports it on first access


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Imports create a million objects that live until the exit, so no collection needs to traverse them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def skip_interpreter_teardown() -> Iterator[None]:
    """End the process after its threads and the exit handlers that the block registers, without freeing each object."""
    status = 1

    @atexit.register  # handlers run in reverse order
    def exit_process() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)

    try:
        yield
        status = 0
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
        raise
