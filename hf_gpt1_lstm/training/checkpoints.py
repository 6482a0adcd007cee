"""Checkpoints: `step-N` to resume from, and `best-N` with the best metric. `from_pretrained` loads either.

They are written atomically, so one that exists is complete. They hold safetensors and JSON, and no pickle.
"""

import copy
import json
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel, TokenizersBackend

from hf_gpt1_lstm.errors import InputError, TrainingError
from hf_gpt1_lstm.loading.pretrained import load_config, load_tokenizer, load_weights, suppress_transformers_logs
from hf_gpt1_lstm.tasks.base import Metrics, TrainingComponents
from hf_gpt1_lstm.training.lora import LoraAdapters
from hf_gpt1_lstm.training.migrations import migrate_tensors
from hf_gpt1_lstm.training.output_directory import FORMAT_VERSION, STATE_FILE, TENSORS_FILE, OutputDirectory
from hf_gpt1_lstm.utils.files import write_atomically

type StateDict = dict[str, Tensor]


@dataclass
class TrainerState:
    """The fields are the keys of position.json. The RNG state and the data order follow from the seed and `step`."""

    step: int = 0
    seconds: float = 0.0
    progress: float = 0.0  # from 0 to 1
    metrics: Metrics = field(default_factory=dict)  # of the latest validation
    validation_seconds: float = 0.0
    owes_validation: bool = False  # the validation at `step` is pending
    unlogged_losses: dict[str, list[float]] = field(default_factory=dict)
    # Of `EarlyStopping`. After a kill, the checkpoint `best-N` may be from a later step than this state.
    best_score: float | None = None
    best_progress: float = 0.0
    stale_validation_count: int = 0
    cooldown: list[int] | None = None  # its first and its last step
    format_version: int = FORMAT_VERSION

    @property
    def is_finished(self) -> bool:
        return self.progress == 1 and not self.owes_validation


@dataclass
class CheckpointManager:
    """For the main process, the only one that accesses the output directory. `prefix` is "step" or "best"."""

    output_directory: OutputDirectory
    components: TrainingComponents
    lora: LoraAdapters | None = None

    def find_latest(self, prefix: str) -> Path | None:
        return max(self.output_directory.list_checkpoints(prefix).items(), default=(0, None))[1]

    def read_state(self, prefix: str) -> TrainerState | None:
        if (path := self.find_latest(prefix)) is None:
            return None
        try:
            values = json.loads((path / STATE_FILE).read_bytes())
        except (OSError, ValueError) as error:
            raise _build_corruption_error(path, error) from error
        if (version := values.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
            raise InputError(f"{path} has format_version={version}. Upgrade hf-gpt1-lstm to resume it.")
        return TrainerState(**values)

    def save_best(self, step: int, metrics: Metrics) -> None:
        weights = self.lora.compute_merged_weights() if self.lora else None
        self._save_checkpoint("best", TrainerState(step, metrics=metrics), weights, {})

    def save_latest(self, state: TrainerState, tensors: StateDict) -> None:
        # The adapters are stored unmerged, because subtracting them again would introduce rounding errors.
        weights, adapters = (self.lora.base_weights, self.lora.state_dict()) if self.lora else (None, {})
        self._save_checkpoint("step", state, weights, tensors | adapters)

    def save_snapshot(self, step: int) -> None:
        """Keep the current model. A resumed run finds the snapshot of its first step, unless it was killed before."""
        output_directory = self.output_directory
        if not (path := output_directory.snapshots_path / f"step-{step}").exists():
            with write_atomically(path, output_directory.temporary_path, sync=True) as directory:
                self.save_model(directory, self.lora.compute_merged_weights() if self.lora else None)
                path.parent.mkdir(exist_ok=True)

    def load_latest(self) -> tuple[TrainerState, StateDict | None]:
        """Load the latest `step-N`, if any, into the model. Return its state and the tensors of `TrainingStep`."""
        path, state = self.find_latest("step"), self.read_state("step")
        if path is None or state is None:
            return TrainerState(), None
        try:
            weights, tensors = self._load_model(path).state_dict(), migrate_tensors(load_file(path / TENSORS_FILE))
        except (OSError, SafetensorError, InputError) as error:
            raise _build_corruption_error(path, error) from error
        if self.lora:
            self.lora.load_state_dict(weights | tensors)
        else:
            self.components.model.load_state_dict(weights)
        return state, tensors

    def load_best(self) -> tuple[PreTrainedModel, TrainerState]:
        path, state = self.find_latest("best"), self.read_state("best")
        assert path is not None and state is not None  # the last step always validates
        return self._load_model(path), state

    def save_model(self, directory: Path, weights: StateDict | None) -> None:
        """Save the tokenizer and the model, with `weights` if given instead of its current weights."""
        with suppress_transformers_logs():
            self.components.model.save_pretrained(directory, state_dict=weights and dict(weights))
            try:
                self.components.tokenizer.save_pretrained(directory)
            except Exception as error:  # `tokenizers` reports a full disk as a bare Exception
                raise OSError(str(error)) from error

    def _load_model(self, path: Path) -> PreTrainedModel:
        # Through from_pretrained, because the stored tensor names may differ from the model's.
        model = self.components.model
        return load_weights(type(model), path, copy.deepcopy(model.config))

    def _save_checkpoint(self, prefix: str, state: TrainerState, weights: StateDict | None, tensors: StateDict) -> None:
        output_directory = self.output_directory
        stale_checkpoints = output_directory.list_checkpoints(prefix)
        # A resumed run may repeat a step. Its checkpoint is kept, since replacing a directory is not atomic.
        if stale_checkpoints.pop(state.step, None) is None:
            path = output_directory.checkpoints_path / f"{prefix}-{state.step}"
            with write_atomically(path, output_directory.temporary_path, sync=True) as directory:
                self.save_model(directory, weights)
                (directory / STATE_FILE).write_text(json.dumps(asdict(state)))
                if tensors:
                    save_file(tensors, directory / TENSORS_FILE)
                    shutil.copymode(directory / STATE_FILE, directory / TENSORS_FILE)  # safetensors ignores the umask
                path.parent.mkdir(exist_ok=True)
        for path in stale_checkpoints.values():
            output_directory.remove_directory(path)


def load_checkpoint_tokenizer(path: Path) -> TokenizersBackend:
    try:
        load_config(path)  # nothing else reads config.json, so only this detects its corruption
        return load_tokenizer(path)
    except InputError as error:
        raise _build_corruption_error(path, error) from error


def _build_corruption_error(path: Path, error: Exception) -> TrainingError:
    return TrainingError(f"The checkpoint {path} is corrupt ({error}). Delete that directory to continue without it.")
