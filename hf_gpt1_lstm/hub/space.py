"""Publishing the demo page as a Gradio Space. It carries this package's source, which is on no package index."""

import hashlib
import json
import logging
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.hub.card_metadata import join_card, split_card, validate_card
from hf_gpt1_lstm.hub.cards import CARD_FILE
from hf_gpt1_lstm.hub.repository import Repository, check_repository, guard_push, open_repository

logger = logging.getLogger(__name__)

PACKAGE_DIRECTORY = Path(__file__).parents[1]
PACKAGE_FILE_SUFFIXES = (".py", ".md", ".toml")
APP_FILE, REQUIREMENTS_FILE, DIGESTS_FILE = "app.py", "requirements.txt", "pushed_digests.json"
APP_TEMPLATE = """\
from hf_gpt1_lstm.demo.space import build_space_page, launch_page

demo = build_space_page({model_id!r}, revision={commit!r})

if __name__ == "__main__":
    launch_page(demo)
"""
CARD_TEXT = """
The demo page of a model, published by `gpt1-lstm push --space`. `hf_gpt1_lstm/` is a copy of the package that runs it.
If the model is private, add a secret `HF_TOKEN` in this Space's settings, with a token that may read the model.
"""
PYTHON_VERSION = "3.14"


def check_space(space_id: str, public: bool) -> None:
    """Raise the errors of `push_space` that can be predicted, so that they come before the model's upload."""
    with guard_push(space_id):
        files = _collect_files()
        if space := check_repository(space_id, "space", public):
            _find_changes(space, files | {APP_FILE: b""})
        validate_card(_build_card(space, space_id, None), "space")


def push_space(space_id: str, model: Repository, public: bool) -> str:
    """Publish a Space that runs `model.commit`, and return its URL. A new Space is never more visible than `model`."""
    files = _collect_files() | {APP_FILE: APP_TEMPLATE.format(model_id=model.id, commit=model.commit).encode()}
    with open_repository(space_id, "space", public, private=bool(model.is_private)) as space:
        changed_files, stale_names = _find_changes(space, files)
        changed_files[DIGESTS_FILE] = json.dumps(_compute_digests(files), indent=2, sort_keys=True).encode()
        changed_files[CARD_FILE] = _build_card(space, space.id, model.id).encode()
        space.commit_files(changed_files, stale_names, "Upload the demo with hf-gpt1-lstm")
    if model.is_private:
        logger.warning(
            f"{model.id} is private, so the Space needs a token that may read it. Add one as the secret HF_TOKEN at "
            f"{space.url}/settings. Your own token was not uploaded."
        )
    return space.url


def _collect_files() -> dict[str, bytes]:
    paths = (path for path in PACKAGE_DIRECTORY.rglob("*") if path.suffix in PACKAGE_FILE_SUFFIXES)
    files = {path.relative_to(PACKAGE_DIRECTORY.parent).as_posix(): path.read_bytes() for path in paths}
    return files | {REQUIREMENTS_FILE: "".join(f"{line}\n" for line in _list_requirements()).encode()}


def _list_requirements() -> list[str]:
    """The package's own, and those of its `demo` extra."""
    try:
        lines = metadata.requires("hf-gpt1-lstm") or []
    except metadata.PackageNotFoundError as error:
        raise InputError(
            "A Space gets the requirements of the installed package. Run `pip install .` first."
        ) from error
    lines = [line.removesuffix('; extra == "demo"') for line in lines]
    return [line for line in lines if "extra ==" not in line]


def _compute_digests(files: dict[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def _find_changes(space: Repository, files: dict[str, bytes]) -> tuple[dict[str, bytes], set[str]]:
    """The files to upload and the names to delete, since the last push. Raise `InputError` if one was edited."""
    if DIGESTS_FILE in space.names:
        content = space.read_file(DIGESTS_FILE)
        with suppress(ValueError, TypeError):
            space.digests = dict(json.loads(content))
    digests, pushed_names = _compute_digests(files), space.digests.keys() & space.names
    changed_names = {name for name in files if name not in pushed_names or space.digests[name] != digests[name]}
    stale_names = pushed_names - files.keys()
    names = changed_names | stale_names
    space.reject_edited_files([name for name in names if not space.is_replaceable(name, digests.get(name))])
    return {name: files[name] for name in changed_names}, stale_names


def _build_card(space: Repository | None, space_id: str, model_id: str | None) -> str:
    """The Space's existing card, if it has one, with the fields that configure the app."""
    has_card = space is not None and CARD_FILE in space.names
    fields, text = split_card(space.read_file(CARD_FILE).decode("utf-8-sig") if space and has_card else CARD_TEXT)
    app_fields: dict[str, Any] = {"sdk": "gradio", "app_file": APP_FILE}
    if any(fields.get(name, value) != value for name, value in app_fields.items()):
        raise InputError(f"The Space {space_id} holds another app, which the push would replace. Choose another name.")
    # The version that the package was tested with: the lower bound of its requirement, as MAJOR.MINOR.PATCH.
    requirement = next(line for line in _list_requirements() if line.startswith("gradio"))
    sdk_version = ".".join([*re.findall(r"\d+", requirement), "0"][:3])
    app_fields |= {"sdk_version": sdk_version, "python_version": PYTHON_VERSION}
    app_fields |= {"models": [model_id]} if model_id else {}
    return join_card({"title": space_id.rpartition("/")[2]} | fields | app_fields, text)
