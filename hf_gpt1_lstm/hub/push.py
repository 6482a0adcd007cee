"""Publishing a model on the Hub, in one commit.

The model is loaded and saved into an empty directory, and only that directory is uploaded. So other files beside the
model and corrupt weights are never sent, and a model from an earlier release gains the current code.
"""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from transformers import CONFIG_MAPPING, CONFIG_NAME, AutoModel, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.hub.card_metadata import remove_local_base_models, validate_card
from hf_gpt1_lstm.hub.cards import CARD_FILE, NAME_LINE, build_minimal_card, prepare_card_for_upload
from hf_gpt1_lstm.hub.repository import (
    Repository,
    check_repository,
    find_repository,
    guard_push,
    open_repository,
    validate_request,
)
from hf_gpt1_lstm.hub.space import check_space, push_space
from hf_gpt1_lstm.loading import pretrained
from hf_gpt1_lstm.loading.model_names import apply_revision, get_loading_options, open_model, pin_model_name
from hf_gpt1_lstm.models.modeling_utils import MODULE_PREFIX
from hf_gpt1_lstm.tasks import registry
from hf_gpt1_lstm.tasks.base import Task
from hf_gpt1_lstm.tasks.registry import ModelName, ModelOrName, load_task_model
from hf_gpt1_lstm.utils.files import compute_digest
from hf_gpt1_lstm.utils.messages import format_argument

logger = logging.getLogger(__name__)


# Left from an earlier model, `from_pretrained` would read any of these files instead of ours, or in addition.
MODEL_FILE_PATTERNS = (
    *("config.json", "generation_config.json", "processor_config.json", "preprocessor_config.json"),
    *("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors"),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)
UPLOAD_ALLOW_PATTERNS = (*MODEL_FILE_PATTERNS, "vocab.json", "merges.txt", "*.py", "*.md", "*.png")
PLOT_LINK = re.compile(r"\]\((loss(?:\.\d+)?\.png)\)")
PUSHED_DIGESTS = "pushed_digests"  # a key of config.json that describes the repository; our configs discard it
COMMIT_MESSAGE = "Upload the model with hf-gpt1-lstm"
BACKBONES = ("GPT1Model", "LSTMModel")


def push(
    model: ModelOrName,
    repo_id: str,
    *,
    public: bool = False,
    space: str | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
) -> str:
    """Publish a model with its tokenizer, code and card, and return the repository's URL.

    Args:
        model: a directory, a Hub id or a loaded model.
        repo_id: owner/name, or a name alone for your own account.
        public: without it, a new repository or Space is private and a public one is refused.
        space: the id of a Gradio Space that gets the demo page of the pushed model.
        revision: the branch, tag or commit to read, if `model` is a Hub id.
        tokenizer: or a captioner's processor. Required for a loaded model that is not from `load_model`.
    """
    return push_repositories(model, repo_id, public, space, revision, tokenizer)["url"]


def push_repositories(
    model: ModelOrName, repo_id: str, public: bool, space: str | None, revision: str | None, tokenizer: Any = None
) -> dict[str, str]:
    """`push`, which returns `url` and, with `space`, also `space_url`."""
    for name in (repo_id, *[space] * (space is not None)):
        validate_request(str(name))
    (model,) = apply_revision(revision, model)
    if isinstance(model, str | os.PathLike):
        model = pin_model_name(model)
    elif tokenizer is None:
        tokenizer = _get_attached_tokenizer(model)
    task, loaded_model, tokenizer = _load_model_or_backbone(model, tokenizer)
    if space is not None and task is None:
        raise InputError(f"A backbone without a head has no demo page. Omit {format_argument('space')}.")
    # A loaded model may have been trained further since its card was written.
    card, plot = _read_card(model) if isinstance(model, str) else (None, None)
    has_card, card = bool(card), remove_local_base_models(card or build_minimal_card(task, loaded_model))
    # A checkpoint of `init` loads as a backbone, but also has tensors for the heads, such as `lm_head.bias`.
    state_dict = _read_state_dict(model) if task is None and isinstance(model, str) else None
    with TemporaryDirectory() as temporary_directory:
        _save_model(loaded_model, tokenizer, directory := Path(temporary_directory), state_dict)
        with guard_push(repo_id):
            validate_card(card, "model")
        if space is not None:
            check_space(space, public)
        with open_repository(repo_id, "model", public) as repository:
            remote_config = _read_remote_config(repository)
            _write_card(directory, repository, card, plot, has_card)
            _commit_directory(directory, repository, remote_config)
    if public and repository.is_private:
        logger.warning("%s was already private, and stays so. Its settings page can make it public.", repository.id)
    if space is None:
        return {"url": repository.url}
    try:
        pushed_repository = find_repository(repository.id, "model") or repository
        return {"url": repository.url, "space_url": push_space(space, pushed_repository, public)}
    except InputError as error:
        raise InputError(f"The model is at {repository.url}, but the Space was not published. {error}") from error


def check_push(repo_id: str, public: bool) -> None:
    """Raise the errors of `push` that can be predicted without a model, and without creating a repository."""
    with guard_push(repo_id):
        if repository := check_repository(repo_id, "model", public):
            _read_remote_config(repository)


def _get_attached_tokenizer(model: PreTrainedModel) -> Any:
    """The tokenizer that `load_model` attached, unless tokens were added to the model since."""
    attached = getattr(model, registry.TOKENIZER_ATTRIBUTE, None)
    if attached is None or len(getattr(attached, "tokenizer", attached)) < model.config.vocab_size:
        raise InputError("This model has no tokenizer for its vocabulary. Pass one as tokenizer=...")
    return attached


def _load_model_or_backbone(model: ModelOrName, tokenizer: Any) -> tuple[Task | None, PreTrainedModel, Any]:
    """`load_task_model`, extended to a backbone without a head, whose task is None."""
    if not isinstance(model, str | os.PathLike):
        return (None, model, tokenizer) if type(model).__name__ in BACKBONES else load_task_model(model, tokenizer)
    if registry.get_architecture_name(config := pretrained.load_config(model)) in BACKBONES:
        backbone = pretrained.load_weights(AutoModel, model, config)
        return None, backbone, pretrained.load_tokenizer(model) if tokenizer is None else tokenizer
    return load_task_model(model, tokenizer, "cpu")


def _read_state_dict(name: ModelName) -> dict[str, Tensor] | None:
    """Every tensor of a model that `load_weights` has validated. None for an adapter, which has no such files."""
    with open_model(name) as name:
        find_file = partial(pretrained.find_optional_file, name, **get_loading_options(name))
        paths = [find_file(file=SAFE_WEIGHTS_NAME)]
        if paths[0] is None and (index_path := find_file(file=SAFE_WEIGHTS_INDEX_NAME)):
            paths = [find_file(file=shard) for shard in set(json.loads(index_path.read_bytes())["weight_map"].values())]
    return {key: tensor for path in paths if path for key, tensor in load_file(path).items()} or None


def _read_card(name: ModelName) -> tuple[str | None, Path | None]:
    """The model's card, and the plot that it links to."""
    with open_model(name) as name:
        options = get_loading_options(name)
        try:
            file = pretrained.find_optional_file(name, CARD_FILE, **options)
            card = file.read_text(encoding="utf-8-sig") if file else ""
        except (OSError, UnicodeError) as error:
            raise InputError(f"The {CARD_FILE} of {name} cannot be read as UTF-8 text: {error}") from error
        plot = pretrained.find_optional_file(name, link[1], **options) if (link := PLOT_LINK.search(card)) else None
    return card.replace(f'name = "{name}"', NAME_LINE), plot  # a copy's snippet must not load the original


def _save_model(model: PreTrainedModel, tokenizer: Any, directory: Path, state_dict: dict[str, Tensor] | None) -> None:
    if not getattr(model, "_auto_class", None) or getattr(model, "peft_config", None):
        raise InputError(
            f"This {type(model).__name__} is not one of this package's classes, or has adapters. Merge those with "
            "merge_and_unload(), or use the model's own push_to_hub."
        )
    vars(model.config).pop("custom_pipelines", None)  # they name code that is not uploaded
    with pretrained.suppress_transformers_logs():
        model.save_pretrained(directory, state_dict=state_dict)
        tokenizer.save_pretrained(directory)


def _read_remote_config(repository: Repository) -> dict[str, Any]:
    """Also sets `repository.digests`. Raise `InputError` if the repository holds a model of another architecture."""
    config: dict[str, Any] = {}
    if CONFIG_NAME in repository.names:
        content = repository.read_file(CONFIG_NAME)
        with suppress(ValueError, TypeError):
            config = dict(json.loads(content))
        model_type = str(config.get("model_type"))
        if model_type not in CONFIG_MAPPING or not CONFIG_MAPPING[model_type].__module__.startswith(MODULE_PREFIX):
            raise InputError(
                f"{repository.id} holds another model (model_type={model_type!r}), which the push would replace. "
                "Choose another repository."
            )
    repository.digests = config.pop(PUSHED_DIGESTS, {})
    return config


def _write_card(directory: Path, repository: Repository, card: str, plot: Path | None, is_own_card: bool) -> None:
    """Under names that replace no edited file. A card that is not the model's own is written only as README.md."""
    if plot:
        plot_name = repository.choose_name(plot.name, content := plot.read_bytes())
        (directory / plot_name).write_bytes(content)
        card = card.replace(f"]({plot.name})", f"]({plot_name})")
    content = prepare_card_for_upload(card, repository.id).encode()
    if (card_name := repository.choose_name(CARD_FILE, content)) == CARD_FILE or is_own_card:
        (directory / card_name).write_bytes(content)
    if card_name != CARD_FILE:
        logger.warning(
            f"{CARD_FILE} in {repository.id} may have been edited, so it is kept. Check that it is correct."
            + f" This model's card is {card_name}." * is_own_card
        )


def _compute_config_digest(config: dict[str, Any]) -> str:
    """The digest of the fields, since config.json cannot store the digest of its own bytes."""
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()


def _commit_directory(directory: Path, repository: Repository, remote_config: dict[str, Any]) -> None:
    """The repository's config.json stores the digest of each file that `push` wrote."""
    names = _filter_names([file.name for file in directory.iterdir()], UPLOAD_ALLOW_PATTERNS)
    stale_names = _filter_names(repository.names - names, MODEL_FILE_PATTERNS)
    config = json.loads((directory / CONFIG_NAME).read_bytes())
    digests = {name: compute_digest(directory / name) for name in names} | {CONFIG_NAME: _compute_config_digest(config)}

    def is_replaceable(name: str) -> bool:
        if name == CONFIG_NAME and remote_config:
            return _compute_config_digest(remote_config) in (digests[name], repository.digests.get(name))
        return repository.is_replaceable(name, digests.get(name))

    # Our models from 0.2.0, `push_to_hub` and `Trainer` have a config without digests.
    if repository.digests or not remote_config:
        repository.reject_edited_files([name for name in names | stale_names if not is_replaceable(name)])
    config[PUSHED_DIGESTS] = repository.digests | digests
    (directory / CONFIG_NAME).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    repository.commit_files({name: directory / name for name in names}, stale_names, COMMIT_MESSAGE)


def _filter_names(names: Iterable[str], patterns: tuple[str, ...]) -> set[str]:
    return {name for name in names if "/" not in name and any(fnmatch(name, pattern) for pattern in patterns)}
