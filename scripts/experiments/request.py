"""One run of an experiment, as it was asked for: its settings, its directory's name and its command."""

import hashlib
import inspect
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hf_gpt1_lstm import InputError, train
from hf_gpt1_lstm.training_config import TrainingConfig, merge_settings
from hf_gpt1_lstm.utils.messages import suggest_name

from .registry import EXPERIMENTS, VARIANTS, Experiment, Variant


@dataclass(frozen=True)
class ExperimentConfig:
    name: str
    variant_name: str | None = None
    seed: int = TrainingConfig.seed
    model: str | None = None
    overrides: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.name not in EXPERIMENTS:
            raise InputError(f"There is no experiment {self.name!r}. {suggest_name(self.name, EXPERIMENTS)}")
        if self.variant_name and self.experiment.source != "glue":
            raise InputError(f"Variants apply to the GLUE experiments, and {self.name} is not one. Leave it out.")
        if self.variant.task not in (None, self.experiment.task):
            raise InputError(f"{self.variant_name} applies to {self.variant.task} tasks, and {self.name} is not one.")
        if self.model and (self.variant.model or self.variant.copy):
            raise InputError(f"The variant {self.variant_name} chooses the model. Leave out --model.")
        if self.experiment.task is None and (self.overrides or self.seed != TrainingConfig.seed):
            raise InputError(f"{self.name} trains nothing, so --set and --seed do not apply. Leave them out.")
        for key in self.overrides.keys() & {"seed", "model"}:
            raise InputError(f"Write --set {key}={self.overrides[key]} as --{key} {self.overrides[key]}.")
        # They go to `train` as keywords, where one such as `push` would be taken for an argument.
        for key in self.overrides.keys() & inspect.signature(train).parameters.keys():
            raise InputError(f"There is no setting {key!r}. docs/training.md lists them.")

    @property
    def experiment(self) -> Experiment:
        return EXPERIMENTS[self.name]

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.variant_name] if self.variant_name else Variant("")

    @property
    def settings(self) -> dict[str, Any]:
        return merge_settings(self.experiment.settings, self.variant.settings, self.overrides, {"seed": self.seed})

    @property
    def recipe(self) -> str | None:
        return None if self.model or self.variant.model else self.experiment.recipe

    @property
    def published(self) -> dict[str, Any] | None:
        if self.variant_name is None:
            return self.experiment.published or None
        figures = self.experiment.ablations.get(self.variant_name)
        return None if figures is None else {"by": self.experiment.published["by"], **figures}

    @property
    def public_model(self) -> str | None:
        """`model` without any local path."""
        return Path(self.model).resolve().name if self.model and Path(self.model).exists() else self.model

    @property
    def label(self) -> str:
        """Such as `rte_no-lm_seed=1_epochs=2`. Requests that differ have different labels."""
        parts = [
            self.name,
            self.variant_name,
            self.seed != TrainingConfig.seed and f"seed={self.seed}",
            self.public_model,
        ]
        exact = "_".join([*(part for part in parts if part), *self._assignments()])
        label = re.sub(r"[^\w.=-]", "-", exact, flags=re.ASCII)[:120]
        # Two models' directories may have one name.
        local = Path(self.model).resolve() if self.model and Path(self.model).exists() else ""
        if label == exact and not local and "=" not in "".join(self.overrides.values()):
            return label
        return f"{label}_{hashlib.sha256(f'{self.command} {local}'.encode()).hexdigest()[:8]}"

    @property
    def command(self) -> str:
        words = ["scripts/reproduce", self.name, "--data", "DIR"]
        words += ["--variant", self.variant_name] if self.variant_name else []
        words += ["--seed", str(self.seed)] if self.seed != TrainingConfig.seed else []
        words += ["--model", self.public_model] if self.public_model else []
        return shlex.join(words + [word for assignment in self._assignments() for word in ("--set", assignment)])

    def _assignments(self) -> list[str]:
        return [f"{key}={value}" for key, value in sorted(self.overrides.items())]
