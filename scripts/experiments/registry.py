"""What experiments.toml declares."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Experiment:
    title: str  # names the test data
    source: str  # a key of SOURCES
    files: dict[str, list[str]]  # for each split, one file or two line-aligned ones
    task: str | None = None  # None where nothing is trained
    questions: str | None = None  # then, a key of zero_shot.READERS
    study: str | None = None  # or a key of reading_studies.STUDIES
    prepare: str | None = None  # a key of splits.PREPARERS, where the files are not the splits as they stand
    columns: dict[str, Any] = field(default_factory=dict)
    recipe: str | None = None  # for the default model; a model that is named trains with its own defaults
    settings: dict[str, Any] = field(default_factory=dict)
    published: dict[str, Any] = field(default_factory=dict)  # `by`, and metrics
    ablations: dict[str, dict[str, float]] = field(default_factory=dict)  # the same authors' metrics, by variant
    metric: str | None = None  # set for the experiments that scripts/compare runs
    is_english: bool = True  # whether scripts/compare runs the released GPT-1 and the MiniLM probe


@dataclass(frozen=True)
class Variant:
    """One change to a GLUE experiment."""

    title: str
    task: str | None = None  # if it applies to only one
    model: str | None = None
    copy: str | None = None  # a key of model_variants.CHANGES
    settings: dict[str, Any] = field(default_factory=dict)


_declared = tomllib.loads(Path(__file__).with_name("experiments.toml").read_text(encoding="utf-8"))
SOURCES: dict[str, str] = _declared["sources"]
ALIASES: dict[str, list[str]] = _declared["aliases"]
EXPERIMENTS = {name: Experiment(**fields) for name, fields in _declared["experiments"].items()}
VARIANTS = {name: Variant(**fields) for name, fields in _declared["variants"].items()}
