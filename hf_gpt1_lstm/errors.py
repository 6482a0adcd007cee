"""The errors that a user can act on. The command prints them without a traceback."""

from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """An invalid file, setting or argument. The message names it, its location and the remedy."""


class TrainingError(RuntimeError):
    """A run cannot continue. The message names the cause, and the checkpoint that was kept."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a library that only one of the package's extras installs."""
    try:
        return import_module(module)
    except ImportError as error:
        remedy = f"In a clone of this project's repository, run: pip install '.[{extra}]'"
        raise InputError(f"{purpose} requires {module}. {remedy}") from error
