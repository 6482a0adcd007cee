"""Finding an experiment's files, by their public names, anywhere under one directory."""

import hashlib
import os
from pathlib import Path

from hf_gpt1_lstm import InputError
from hf_gpt1_lstm.data.files import InputFile

from .registry import ALIASES, SOURCES, Experiment

# It marks a run's directory, whose prepared splits have the names of the files that they were cut from.
REQUEST_FILE = "request.json"


def open_input_file(path: Path) -> InputFile:
    """The package's reader, for which gzip and line ends make no difference."""
    return InputFile(str(path), path, "utf-8")


def compute_digest(path: Path) -> str:
    """The SHA-256 of the content, once unzipped."""
    with open_input_file(path).open_binary() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]


def find_public_files(experiment: Experiment, root: Path) -> dict[str, Path]:
    """The path of each file that the experiment names."""
    if not root.is_dir():
        raise InputError(f"--data {root} is not a directory. Give the directory that holds the data sets.")
    paths: list[Path] = []
    for directory, subdirectories, files in os.walk(os.path.abspath(root), followlinks=True):  # noqa: PTH100
        is_run = REQUEST_FILE in files
        subdirectories[:] = [] if is_run else sorted(name for name in subdirectories if not name.startswith("."))
        paths += [Path(directory, name) for name in sorted(files)]
    names = [name for names in experiment.files.values() for name in names]
    return {name: _find_unique_file(name, paths, root, SOURCES[experiment.source]) for name in names}


def _find_unique_file(name: str, paths: list[Path], root: Path, download_instructions: str) -> Path:
    patterns = [spelling + suffix for spelling in (name, *ALIASES.get(name, ())) for suffix in ("", ".gz")]
    result = [path for path in paths if any(map(path.match, patterns))]
    if not result:
        raise InputError(f"{name} is not in {root} or any directory inside it, gzipped or not. {download_instructions}")
    for other in result[1:]:
        if compute_digest(other) != compute_digest(result[0]):
            raise InputError(f"{name} could be {result[0]} or {other}. Give the data set's own directory as --data.")
    return result[0]
