"""Counts, values and argument names, as messages show them."""

import difflib
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    known_names = sorted(known_names)
    matches = difflib.get_close_matches(name, known_names, n=1, cutoff=0.7)
    return f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {', '.join(known_names)}."


def format_count(count: int, plural: str) -> str:
    """Such as "1,200 rows" or "1 row". `plural` ends in a regular English plural."""
    if count != 1:
        return f"{count:,} {plural}"
    return f"1 {plural[:-3]}y" if plural.endswith("ies") else f"1 {plural[:-1]}"


def format_values(items: Any, max_count: int = 20) -> str:
    """Users' values, quoted and shortened for a message."""
    formatted = [repr(item if len(item) <= 60 else item[:57] + "...") for item in map(str, items[:max_count])]
    return ", ".join(formatted) + (f" and {len(items) - max_count:,} more" if len(items) > max_count else "")


IS_COMMAND_LINE = ContextVar("is_command_line", default=False)


def format_argument(name: str, value: object = None) -> str:
    """`format_argument("encoding", "gbk")` is `encoding='gbk'` or `--encoding gbk`. Without `value`, only the name."""
    if not IS_COMMAND_LINE.get():
        return f"`{name}`" if value is None else f"{name}={value!r}"
    flag = "--column" if name == "columns" else f"--{name.replace('_', '-')}"
    if isinstance(value, Mapping):
        return " ".join(f"{flag} {key}={item}" for key, item in value.items())
    return flag if value is None or value is True else f"{flag} {value}"


def format_setting(name: str, value: object) -> str:
    """A training setting or config field: `label_base=1` or `--set label_base=1`."""
    if not IS_COMMAND_LINE.get():
        return f"{name}={value!r}"
    return f"--set {name}={str(value).lower() if isinstance(value, bool) else value}"
