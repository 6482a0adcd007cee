"""Imports run downward only, the commands and the demo call only `api`, and `models/` imports nothing else."""

import ast
import re
from pathlib import Path

import pytest

import hf_gpt1_lstm
from hf_gpt1_lstm.cli.commands import RECIPE_NAMES, TASK_NAMES
from hf_gpt1_lstm.tasks.registry import TASKS
from hf_gpt1_lstm.training.run_config import NAMED_RECIPES

PACKAGE = Path(hf_gpt1_lstm.__file__).parent
LAYERS = [
    {"models"},
    {"errors"},
    {"utils"},
    {"training_config"},
    {"tokenization"},
    {"data"},
    {"batching"},
    {"loading"},
    {"metrics", "plots"},
    {"inference"},
    {"tasks"},
    {"hub", "exporters", "integrations"},
    {"training"},
    {"api"},
    {"demo"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
# What the commands and the demo may import from below `api`.
INTERFACE_IMPORTS = re.compile(r"(api|errors|demo|cli|__version__)(\..+)?|utils\.messages\.IS_COMMAND_LINE")


def list_imports(path):
    """The dotted names that a module imports from this package, without the package's name."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            # The one relative form that transformers' remote code resolves.
            assert path.parent.name == "models" and node.level == 1 and node.module
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name.partition(".")[2] or "__init__" for name in names if name.startswith("hf_gpt1_lstm"))


@pytest.mark.parametrize("path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_follow_layer_order(path):
    layer = path.relative_to(PACKAGE).with_suffix("").parts[0]
    for name in list_imports(path):
        assert layer != "models"
        imported_layer = name.partition(".")[0]
        assert imported_layer in (layer, "__version__") or LEVEL[imported_layer] < LEVEL[layer], name
        assert layer not in ("cli", "demo") or INTERFACE_IMPORTS.fullmatch(name), name


def test_tasks_directory_has_one_module_per_task():
    expected = {"__init__", "base", "registry", *(name.replace("-", "_") for name in TASKS)}
    assert {path.stem for path in PACKAGE.glob("tasks/**/*.py")} == expected


def test_help_lists_registered_tasks_and_recipes():
    assert (sorted(TASKS), sorted(NAMED_RECIPES)) == (TASK_NAMES, RECIPE_NAMES)
