"""A run's output directory: its lock, its record, and which of its files a run may replace.

run.json              the record: the settings and, once the run has finished, its result and its files' digests
metrics.jsonl         the log
checkpoints/          until the run finishes
snapshots/            with `snapshot_steps`: the model at those steps, which no run deletes
.gpt1-lstm.pending/   until the run finishes: its trackers, its teacher's logits and, if it overwrites a finished
                      run, its record and log
config.json, model.safetensors, tokenizer.json, README.md, trackers/, ...    once the run has finished
"""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hf_gpt1_lstm import models
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.training.migrations import LEGACY_CODE_FILES, UNVERIFIED_DIGEST, migrate_record
from hf_gpt1_lstm.utils.files import compute_digest, find_free_name, has_digest, sync_to_disk, write_atomically
from hf_gpt1_lstm.utils.messages import format_argument

logger = logging.getLogger(__name__)

type Record = dict[str, Any]

FORMAT_VERSION = 1
WRITER = "hf-gpt1-lstm"
LOCK_FILE, RECORD_FILE, LOG_FILE = ".gpt1-lstm.lock", "run.json", "metrics.jsonl"
TEMPORARY_DIRECTORY, PENDING_DIRECTORY, TRACKERS_DIRECTORY = ".gpt1-lstm.scratch", ".gpt1-lstm.pending", "trackers"
STATE_FILE, TENSORS_FILE = "position.json", "training.safetensors"

DATA_FILES = {"config.json", "generation_config.json", "processor_config.json", "model.safetensors"}
DATA_FILES |= {"tokenizer.json", "tokenizer_config.json"}
# Loading reads these by name, so a model cannot share its directory with other files of the same names.
MODEL_FILES = DATA_FILES | {file.name for file in Path(models.__file__).parent.glob("[!_]*.py")}
CHECKPOINT_FILES = MODEL_FILES | LEGACY_CODE_FILES | {STATE_FILE, TENSORS_FILE}

# These determine how and where a step is computed, not which steps, so a resumed run may change them.
RUNTIME_SETTINGS = ("device", "precision", "save_steps", "activation_checkpointing", "tokens_per_pass", "tracker")


class OutputDirectory:
    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self.overwrite = path, overwrite
        self.temporary_path = path / TEMPORARY_DIRECTORY
        self.checkpoints_path = path / "checkpoints"
        self.snapshots_path = path / "snapshots"
        self.trackers_path = path / PENDING_DIRECTORY / TRACKERS_DIRECTORY
        self.teacher_cache_path = path / PENDING_DIRECTORY / "teacher"

    @property
    def log_path(self) -> Path:
        return self._state_directory / LOG_FILE

    @property
    def _state_directory(self) -> Path:
        """The location of the current run's record and log. Those of a finished run stay until it is replaced."""
        return self.path / PENDING_DIRECTORY if "result" in _read_record(self.path) else self.path

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory for one run. An earlier run's checkpoints stay until `initialize_run`."""
        is_new, remedy = not self.path.exists(), f"choose another {format_argument('out')}"
        self._require_run_directory()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / LOCK_FILE, blocking=False)
            lock.acquire()
        except Timeout as error:
            raise InputError(f"Another run is writing to {self.path}. Wait for it, or {remedy}.") from error
        except OSError as error:
            raise InputError(f"{self.path} is not writable ({error.strerror}), so {remedy}.") from error
        try:
            shutil.rmtree(self.temporary_path, ignore_errors=True)  # left by a killed run
            self.temporary_path.mkdir(exist_ok=True)
            self._require_replaceable()  # under the lock, since another run may have just finished
            yield
        finally:
            shutil.rmtree(self.temporary_path, ignore_errors=True)
            with suppress(OSError):
                (self.path / LOCK_FILE).unlink()
                if is_new:
                    self.path.rmdir()  # succeeds only if the run wrote nothing
            lock.release()

    def find_resumable_run(self) -> tuple[Record, Path] | None:
        """The record of the unfinished run and one of its checkpoints, if it has any."""
        record, checkpoints = _load_record(self._state_directory), self._list_all_checkpoints()
        return (record, checkpoints[0]) if record and checkpoints else None

    def initialize_run(self, record: Record) -> None:
        """Keep the checkpoints if `record` matches the stored one, and otherwise start from step 0."""
        if stored_record := _load_record(self._state_directory):
            if not (changes := list_changes(stored_record, record)):
                if self.log_path.exists():  # a copy, because appending would also modify any hard link to the log
                    with write_atomically(self.log_path, self.temporary_path, sync=True) as path:
                        shutil.copyfile(self.log_path, path)
                return
            if (self._list_all_checkpoints() or (self.path / "config.json").exists()) and not self.overwrite:
                raise InputError(
                    f"{self.path} holds an unfinished run that differs from this one: {'; '.join(changes)}. "
                    f"Repeat its command to resume it, or add {format_argument('overwrite', True)} to restart."
                )
        digests = self.find_owned_files()
        self._remove_checkpoints()
        self.remove_directory(self.trackers_path)
        # An earlier run's snapshots are neither deleted nor mixed with this run's.
        records = record, stored_record, _read_record(self.path)
        has_snapshots = any(item.get("settings", {}).get("snapshot_steps") for item in records)
        if has_snapshots and os.path.lexists(self.snapshots_path):
            _rename_to_backup(self.snapshots_path, "is not from this run")
        self._state_directory.mkdir(exist_ok=True)
        self.log_path.unlink(missing_ok=True)
        self._write_record(self._state_directory, record | {"digests": digests})

    def finalize_run(self, model_directory: Path, record: Record) -> None:
        """Move the final model in, with its log and trackers. A run that it replaces is intact until this call.

        Nothing loads without config.json, which is removed first and added last, so two models are never mixed.
        Every operation before the last write of run.json can be repeated after a crash.
        """
        state_directory, log_path = self._state_directory, self.log_path
        model_files = sorted(file.name for file in model_directory.iterdir())
        shutil.copyfile(log_path, model_directory / LOG_FILE)
        required_names = set(DATA_FILES)
        if self.trackers_path.exists():
            shutil.copytree(self.trackers_path, model_directory / TRACKERS_DIRECTORY, ignore_dangling_symlinks=True)
            if (self.path / TRACKERS_DIRECTORY).is_file():
                required_names.add(TRACKERS_DIRECTORY)
        paths = filter(Path.is_file, model_directory.rglob("*"))
        files = {path.relative_to(model_directory).as_posix(): path for path in paths}
        sync_to_disk(*files.values())
        digests = {name: compute_digest(file) for name, file in files.items()}

        self._remove_previous_files(required_names | files.keys(), log_path)
        self._write_record(state_directory, _read_record(state_directory) | {"digests": digests})
        for name in sorted(files, key=lambda name: name == "config.json"):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            files[name].replace(self.path / name)
        self._write_record(state_directory, record | {"files": model_files, "digests": digests})
        (state_directory / RECORD_FILE).replace(self.path / RECORD_FILE)
        sync_to_disk(self.path)
        self._remove_run_state()

    def find_owned_files(self) -> dict[str, str]:
        """The digests, by relative path, of the files that a run wrote here and that are not known to be edited."""
        records = map(_load_record, (self.path, self.path / PENDING_DIRECTORY))
        # Sorted, so that a matching digest takes precedence over `UNVERIFIED_DIGEST`.
        entries = sorted({entry for record in records for entry in record.get("digests", {}).items()})
        unverified = {(path.name, UNVERIFIED_DIGEST) for path in self.path.iterdir() if path.is_file()}
        return dict(entry for entry in entries if entry in unverified or has_digest(self.path, *entry))

    def list_checkpoints(self, prefix: str) -> dict[int, Path]:
        """The checkpoints named `{prefix}-N`, by step. A user's copy, such as `best-9.kept`, is excluded."""
        steps = {path: path.name.removeprefix(f"{prefix}-") for path in self.checkpoints_path.glob(f"{prefix}-*")}
        return {
            int(step): path
            for path, step in steps.items()
            if step.isdecimal() and not path.is_symlink()
            if (path / STATE_FILE).exists() or (path / TENSORS_FILE).exists()
        }

    def remove_directory(self, directory: Path) -> None:
        """Rename and then delete, so that a kill leaves no partial directory. A modified checkpoint is backed up."""
        if not directory.exists():
            return
        is_checkpoint = directory.parent == self.checkpoints_path
        if is_checkpoint and {file.name for file in directory.glob("[!._]*")} - CHECKPOINT_FILES:
            _rename_to_backup(directory)
        else:
            shutil.rmtree(trash_path := self.temporary_path / "discarded", ignore_errors=True)
            shutil.rmtree(directory.rename(trash_path), ignore_errors=True)

    def _remove_previous_files(self, required_names: set[str], log_path: Path) -> None:
        """Delete the owned files, except `log_path`. Back up any other file that has one of `required_names`."""
        digests = self.find_owned_files()
        names = self._list_existing(required_names | digests.keys())
        for name in sorted(names, key=lambda name: name != "config.json"):
            if (file := self.path / name) == log_path:
                continue
            if digests.get(name, UNVERIFIED_DIGEST) == UNVERIFIED_DIGEST:
                _rename_to_backup(file)
            else:
                file.unlink()
                with suppress(OSError):
                    for directory in Path(name).parents[:-1]:
                        (self.path / directory).rmdir()

    def _write_record(self, directory: Path, record: Record) -> None:
        with write_atomically(directory / RECORD_FILE, self.temporary_path, sync=True) as path:
            path.write_text(json.dumps({"writer": WRITER, "format_version": FORMAT_VERSION, **record}, indent=2) + "\n")

    def _list_all_checkpoints(self) -> list[Path]:
        return [*self.list_checkpoints("step").values(), *self.list_checkpoints("best").values()]

    def _remove_checkpoints(self) -> None:
        for path in self._list_all_checkpoints():  # `step-N` first, since it cannot resume without `best-N`
            self.remove_directory(path)
        with suppress(OSError):
            self.checkpoints_path.rmdir()

    def _remove_run_state(self) -> None:
        self._remove_checkpoints()
        self.remove_directory(self.path / PENDING_DIRECTORY)

    def _list_existing(self, names: set[str]) -> set[str]:
        return {name for name in names if os.path.lexists(self.path / name)}

    def _require_replaceable(self) -> None:
        remedy = f"choose another {format_argument('out')}"
        if "result" in _read_record(self.path):
            if not _read_record(self.path / PENDING_DIRECTORY):
                self._remove_run_state()  # the finished run may have been killed before it did so
            if not self.overwrite:
                raise InputError(
                    f"{self.path} holds a finished run. Add {format_argument('overwrite', True)} to replace it, "
                    f"or {remedy}."
                )
        if foreign_names := self._list_existing(MODEL_FILES) - self.find_owned_files().keys():
            raise InputError(
                f"{self.path / min(foreign_names)} was edited or was not written by `train`, and the new model would "
                f"replace it. Move it, or {remedy}."
            )

    def _require_run_directory(self) -> None:
        if not self.path.exists():
            return
        record, argument = _read_record(self.path), format_argument("out")
        if not record and (not self.path.is_dir() or not all(map(is_system_file, self.path.iterdir()))):
            raise InputError(
                f"{self.path} exists and was not written by `train`, so it is never overwritten. "
                f"Choose a new or empty directory for {argument}."
            )
        if (version := record.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
            raise InputError(f"{self.path} has format_version={version}. Upgrade, or choose another {argument}.")
        names = LOCK_FILE, TEMPORARY_DIRECTORY, PENDING_DIRECTORY, TRACKERS_DIRECTORY, f"{TRACKERS_DIRECTORY}/{WRITER}"
        for path in filter(Path.is_symlink, (self.checkpoints_path, self.log_path, *map(self.path.joinpath, names))):
            raise InputError(f"{path} is a symbolic link, which a run would write through. Remove it.")


def list_changes(stored_record: Record, record: Record) -> list[str]:
    """The differences between two records that prevent resuming."""
    old, new = (
        {name: item.get(name) for name in ("task", "model", "revision", "teacher")} | item["settings"]
        for item in (stored_record, json.loads(json.dumps(record)))  # with the types that JSON stores
    )
    changes = [
        f"{name} was {old.get(name)} and is now {new.get(name)}"
        for name in sorted({*old, *new} - {*RUNTIME_SETTINGS})
        if old.get(name) != new.get(name)
    ]
    return changes or (["the data has changed"] if stored_record["data"] != record["data"] else [])


def _read_record(directory: Path) -> Record:
    """The directory's run.json as stored. Empty unless `train` wrote it."""
    try:
        record = json.loads((directory / RECORD_FILE).read_bytes())
    except OSError, ValueError:
        return {}
    return record if isinstance(record, dict) and record.get("writer") == WRITER else {}


def _load_record(directory: Path) -> Record:
    """`_read_record` in the current format. Migration may compute the digests of large files."""
    record = _read_record(directory)
    return record and migrate_record(record, directory / RECORD_FILE, MODEL_FILES)


def is_system_file(path: Path) -> bool:
    return path.name.startswith(".") or path.name.lower() in {"thumbs.db", "desktop.ini", "lost+found", "icon\r"}


def _rename_to_backup(path: Path, reason: str = "may contain changes that `train` did not make") -> None:
    backup_name = find_free_name(f"{path.name}.backup", lambda name: not os.path.lexists(path.with_name(name)))
    logger.warning(f"{path} {reason}, so it is renamed to {backup_name}.")
    path.rename(path.with_name(backup_name))
