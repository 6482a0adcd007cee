"""A model's name: a directory, or a Hub id that is pinned to one commit for all the files of a load."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError

from hf_gpt1_lstm.data.readers.arrow import REVISION_PATTERN, parse_hub_name
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils.files import expand_user_path
from hf_gpt1_lstm.utils.hub_requests import HubSnapshot, guard_hub_requests, resolve_snapshot
from hf_gpt1_lstm.utils.messages import format_argument

# owner/name, or GPT-1's id from before owners
HUB_ID = re.compile(rf"(?P<id>\w[\w.-]*/\w[\w.-]*|openai-gpt)(?:#(?P<revision>{REVISION_PATTERN}))?", re.ASCII)


class PinnedHubId(str):
    """A Hub id, without its revision, that carries the commit which it was resolved to."""

    snapshot: HubSnapshot


def match_hub_id(name: object) -> re.Match[str] | None:
    """A `Path`, an existing path and a name whose owner is a local directory are never sent to the Hub."""
    if not isinstance(name, str) or not (match := HUB_ID.fullmatch(name)) or Path(match["id"].split("/")[0]).exists():
        return None
    return match


def pin_model_name(name: str | os.PathLike) -> str:
    """An existing path, or a `PinnedHubId`. Only the first call for a Hub id makes a request."""
    if isinstance(name, PinnedHubId):
        return name
    if os.path.exists(path := expand_user_path(name)):  # noqa: PTH110 (Path("") is the working directory)
        return path
    if not (match := match_hub_id(name)):
        raise InputError(
            f"{path} is not a directory. A Hub id has the form owner/name, where owner is not a local directory."
        )
    pinned_id = PinnedHubId(match["id"])
    try:
        pinned_id.snapshot = resolve_snapshot(match["id"], "model", match["revision"])
    except HFValidationError as error:
        raise InputError(f"{name} is neither a directory nor a Hub id. {error}") from error
    return pinned_id


@contextmanager
def open_model(name: str | os.PathLike) -> Iterator[str]:
    """Yield `pin_model_name(name)`. The block's requests get timeouts, retries and the Hub's error messages."""
    if isinstance(pinned_name := pin_model_name(name), PinnedHubId):
        with guard_hub_requests(pinned_name.snapshot.describe_error, pinned_name.snapshot.is_offline):
            yield pinned_name
    else:
        yield pinned_name


def get_loading_options(name: str | os.PathLike) -> dict[str, Any]:
    """The keyword arguments with which `from_pretrained` reads the commit of a name from `open_model`."""
    if not isinstance(pinned_name := pin_model_name(name), PinnedHubId):
        return {}
    return {"revision": pinned_name.snapshot.commit, "local_files_only": pinned_name.snapshot.is_offline}


def apply_revision(revision: str | None, model: Any, *data: Any) -> tuple[Any, ...]:
    """`(model, *data)`, with `#revision` after the model's Hub id or, if it has none, after each dataset's."""
    if revision is None:
        return model, *data
    argument = format_argument("revision", revision)
    if not isinstance(revision, str) or not re.fullmatch(REVISION_PATTERN, revision):
        raise InputError(f"{argument} is not the name of a branch, tag or commit.")
    names = [model, *data]
    matches = [match] if (match := match_hub_id(model)) else [None, *map(parse_hub_name, data)]
    if not any(matches):
        raise InputError(
            f"{argument} applies to a Hub id, but none was given. Write a model as OWNER/NAME, and a dataset as "
            "hf://datasets/OWNER/NAME."
        )
    for index, match in enumerate(matches):
        if match and match["revision"] not in (None, revision):
            raise InputError(f"{names[index]} already names a revision. Omit {argument}.")
        if match and not match["revision"]:
            names[index] += f"#{revision}"
    return tuple(names)
