"""Writing files safely: atomically, and never over a file that this package did not write."""

import hashlib
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path

logger = logging.getLogger(__name__)


def expand_user_path(name: str | os.PathLike) -> str:
    """A directory or a Hub id, with a leading `~` as the home directory."""
    return os.path.expanduser(name)  # noqa: PTH111 (a Path would turn ./a/b into what looks like a Hub id)


def sync_to_disk(*paths: Path) -> None:
    """Flush files and directories, or a power failure could leave an empty file after a rename."""
    for path in paths:
        # Windows and some network drives cannot sync a directory.
        with suppress(OSError) if path.is_dir() else nullcontext():
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def compute_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def has_digest(directory: Path, name: str, digest: str | None) -> bool:
    """False for a symbolic link, and for a `name` that passes through one or leaves `directory`."""
    file = directory.resolve() / name
    return file.is_file() and file.resolve() == file and compute_digest(file) == digest


def find_free_name(name: str, is_free: Callable[[str], bool]) -> str:
    """`README.md`, or else the first free name of `README.1.md`, `README.2.md`, ..."""
    path = Path(name)
    return name if is_free(name) else next(filter(is_free, (f"{path.stem}.{i}{path.suffix}" for i in count(1))))


def choose_name(name: str, directory: Path, owned_names: Container[str]) -> str:
    """The name under which to write `name` into `directory` without replacing a user's file."""
    free_name = find_free_name(name, lambda other: other in owned_names or not os.path.lexists(directory / other))
    if free_name != name:
        logger.warning(f"{directory / name} may be yours or edited, so it is kept. The new one is {free_name}.")
    return free_name


@contextmanager
def write_atomically(path: Path, temporary_directory: Path | None = None, *, sync: bool = False) -> Iterator[Path]:
    """Yield an unused path at which to write a file or directory. It replaces `path` if the block succeeds.

    `temporary_directory` must be on the file system of `path`. With `sync`, the result survives a power failure.
    """
    temporary_path = (temporary_directory or path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        yield temporary_path
        if sync:
            sync_to_disk(*temporary_path.glob("*"), temporary_path)
        temporary_path.replace(path)
        if sync:
            sync_to_disk(path.parent)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)
        with suppress(OSError):
            temporary_path.unlink()
