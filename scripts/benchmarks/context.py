"""What the rows share: the options, the data and the starting model."""

import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from hf_gpt1_lstm.data.columns import ReadOptions
from hf_gpt1_lstm.data.sources import DataSource, read_lines
from hf_gpt1_lstm.loading.model_source import RELEASED_GPT1
from hf_gpt1_lstm.tasks.base import TrainingComponents
from hf_gpt1_lstm.tasks.classification import LabeledTask
from hf_gpt1_lstm.tasks.registry import get_task
from hf_gpt1_lstm.training.run_config import resolve_run_config
from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.devices import has_fast_bf16

STORIES = "rocstories/cloze_test_val__spring2016.csv"
NBEST_LISTS = "librispeech-nbest/dev_other"


@dataclass
class BenchmarkContext:
    data: Path
    temporary_directory: Path  # gone after the run
    cache_directory: Path  # for the models that one row trains and another uses
    model: str = RELEASED_GPT1
    device: str = "cpu"
    repeats: int = 3
    tiny: bool = False
    stories: int = 256
    ptb: dict[str, Any] = field(default_factory=lambda: {"max_minutes": 3})
    translation: dict[str, Any] = field(default_factory=lambda: {"max_minutes": 0.75})
    joey_minutes: float = 3
    joey_python: str | None = None

    @cached_property
    def fast_precision(self) -> str:
        """What training takes by default, and so does a tuned peer."""
        return "bf16" if has_fast_bf16(torch.device(self.device)) else "fp32"

    def select_size(self, full: int, tiny: int) -> int:
        return tiny if self.tiny else full

    def find_file(self, name: str) -> str:
        for path in (self.data / name, self.data / f"{name}.gz"):
            if path.exists():
                return str(path)
        raise FileNotFoundError(f"{self.data} has no {name} or {name}.gz.")

    def read_column(self, name: str, column: str) -> list[str]:
        return list(read_lines(self.find_file(name), ReadOptions({"text": column})))

    @staticmethod
    def format_flags(settings: dict[str, Any]) -> str:
        return "`" + " ".join(f"--set {name}={value}" for name, value in settings.items()) + "`"

    def create_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.temporary_directory))

    def prepare_training(
        self, task_name: str, model: str, data: str, valid: str | None = None, **overrides: Any
    ) -> tuple[TrainingComponents, TrainingConfig, Path]:
        """What `train` would start from, and a directory with its model for every side to load."""
        task, directory = get_task(task_name), self.create_directory()
        sources = DataSource(data), DataSource(valid) if valid else None
        recipe = "gpt1-fine-tuning" if isinstance(task, LabeledTask) else None  # the peers implement the paper's
        run_config = resolve_run_config(task, *sources, model, recipe, {"device": self.device} | overrides)
        components = run_config.prepare(self.create_directory())
        settings = components.run_config.settings
        components.model.save_pretrained(directory)
        components.tokenizer.save_pretrained(directory)
        return components, settings, directory


def count_matrix_weights(model: Any) -> tuple[int, int]:
    """How many weights a token is multiplied by: in the layers, and in the vocabulary projection."""
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    layers = sum(p.numel() for p in model.base_model.parameters() if p.ndim == 2 and p not in tables)
    return layers, model.lm_head.weight.numel()
