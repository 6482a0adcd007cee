"""Converting what earlier releases stored to the current format, in memory, when it is loaded."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.files import compute_digest

# The values that reproduce an earlier release's behavior, for settings that it lacked and whose defaults differ.
LEGACY_SETTINGS: dict[str, Any] = {"deduplicate_validation": False, "extend_vocabulary": False, "encoding_version": 1}
LEGACY_SETTINGS |= {"validation_version": 1, "early_stopping_patience": None}
# The remote code that 0.2.0 saved in checkpoints and models, and that `models/` no longer has.
LEGACY_CODE_FILES = {
    f"{name}.py"
    for name in (
        *("attention_decoder", "auto", "auxiliary_loss", "backbone", "bf16_lstm", "configuration_decoder"),
        *("configuration_heads", "heads", "int8", "kernels", "kv_cache", "language_model", "packing", "pretrained"),
        *("recurrence", "tiled_weights", "trainer_batches", "tree_attention", "vocabulary_loss"),
    )
}
# The digest of a file that a run wrote, but that may have been edited since. It is backed up, not deleted.
UNVERIFIED_DIGEST = ""


def migrate_record(record: dict[str, Any], path: Path, model_files: set[str]) -> dict[str, Any]:
    """`record`, read from `path`, with `defaults`, `digests` and every setting. `model_files` are today's names."""
    base = asdict(TrainingConfig()) | LEGACY_SETTINGS
    return record | {
        "settings": base | record["settings"],
        "defaults": base | record.get("defaults", record["settings"]),
        "digests": record["digests"] if "digests" in record else _infer_digests(record, path, model_files),
    }


def migrate_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Concatenate recurrent states stored as `carried.MICRO_BATCH.LAYER` into `carried.0.LAYER`."""
    keys = [key for key in tensors if key.startswith("carried.") and not key.startswith("carried.0.")]
    for key in sorted(keys, key=lambda key: int(key.split(".")[1])):
        target_key = f"carried.0.{key.split('.')[2]}"
        tensors[target_key] = torch.cat([tensors[target_key], tensors.pop(key)], dim=1)
    return tensors


def _infer_digests(record: dict[str, Any], path: Path, model_files: set[str]) -> dict[str, str]:
    """run.json was written last, so a file with a later modification time was edited."""
    directory, names = path.parent, set(record.get("files", []))
    if "result" in record:
        events = directory.glob("trackers/hf-gpt1-lstm/events.out.tfevents.*")
        names = names or model_files | LEGACY_CODE_FILES | {"README.md", "loss.png"}
        names |= {"metrics.jsonl", *(file.relative_to(directory).as_posix() for file in events)}
    digests = {}
    for name in names:
        if not (file := directory / name).is_file():
            continue
        if file.stat().st_mtime_ns <= path.stat().st_mtime_ns:
            # Copying the directory resets the times and can hide an edit, which is most likely in the card.
            digests[name] = UNVERIFIED_DIGEST if name == "README.md" else compute_digest(file)
        elif name in model_files:
            digests[name] = UNVERIFIED_DIGEST
    return digests
