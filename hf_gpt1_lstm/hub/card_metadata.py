"""The YAML metadata of a card that another program, or its user, may have written."""

import re
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml
from huggingface_hub import HfApi, get_session, hf_raise_for_status
from huggingface_hub.errors import BadRequestError
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from huggingface_hub.utils import build_hf_headers

from hf_gpt1_lstm.data.files import path_exists
from hf_gpt1_lstm.errors import InputError

PATH_SYNTAX = re.compile(r"^[/~.]|\\|^\w:|/.*/|/$")
BASE_MODEL_TAG = re.compile(r"base_model:(?:(?:adapter|finetune|merge|quantized):)?(.*)")


def split_card(card: str) -> tuple[dict[str, Any], str]:
    """The metadata, and the text after it."""
    if not (match := REGEX_YAML_BLOCK.search(card)):
        return {}, card
    try:
        metadata = yaml.safe_load(match[2]) or {}
    except yaml.YAMLError as error:
        raise InputError(f"The metadata of README.md is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(metadata, dict):
        raise InputError("The metadata of README.md, between its `---` lines, must be `key: value` lines.")
    return metadata, card[match.end() :]


def join_card(metadata: dict[str, Any], text: str) -> str:
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n{text}"


def remove_local_base_models(card: str) -> str:
    """`Trainer` and PEFT store `name_or_path` as the base model, which may be empty or a directory."""
    metadata, text = split_card(card)
    cleaned, local_names = dict(metadata), set()
    if "base_model" in metadata:
        names = value if isinstance(value := metadata["base_model"], list) else [value]
        local_names = {name for name in names if isinstance(name, str) and _is_local_name(name)}
        hub_names = [name for name in names if name and not (isinstance(name, str) and name in local_names)]
        if not hub_names:
            del cleaned["base_model"]
            cleaned.pop("base_model_relation", None)
        elif hub_names != names:
            cleaned["base_model"] = hub_names
    if isinstance(tags := metadata.get("tags"), list):
        matches = [BASE_MODEL_TAG.fullmatch(str(tag)) for tag in tags]
        local_names |= {match[1] for match in matches if match and _is_local_name(match[1])}
        cleaned["tags"] = [
            tag for tag, match in zip(tags, matches, strict=True) if not match or match[1] not in local_names
        ]
    if cleaned == metadata:
        return card
    card = join_card(cleaned, text)
    for path in sorted(local_names, key=len, reverse=True):
        if name := PureWindowsPath(path.strip()).name:  # it splits at either separator
            card = card.replace(path, name)
    return card


def _is_local_name(name: str) -> bool:
    return not name.strip() or bool(PATH_SYNTAX.search(name)) or path_exists(Path(name).parts[0])


def validate_card(card: str, repo_type: str) -> None:
    """The Hub's own check, which the client makes only when it commits. `ModelCard.validate` would reformat `card`."""
    url, body = f"{HfApi().endpoint}/api/validate-yaml", {"content": card, "repoType": repo_type}
    try:
        hf_raise_for_status(get_session().post(url, json=body, headers=build_hf_headers()))
    except BadRequestError as error:
        message = " ".join(str(error.server_message).split()).removesuffix(".")
    else:
        return
    raise InputError(f"The Hub refused the metadata of README.md: {message}. Correct that first.")
