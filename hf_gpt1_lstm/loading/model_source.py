"""The model that a run starts from: an architecture to train from scratch, or a pretrained model."""

import copy
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, TokenizersBackend

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.loading.embeddings import resize_embeddings
from hf_gpt1_lstm.loading.model_names import PinnedHubId, pin_model_name
from hf_gpt1_lstm.loading.pretrained import build_config, load_config, load_tokenizer, load_weights
from hf_gpt1_lstm.models.configuration_gpt1 import GPT1Config
from hf_gpt1_lstm.models.configuration_lstm import LSTMConfig
from hf_gpt1_lstm.models.modeling_utils import TASK_SUFFIXES
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer, extend_vocabulary
from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.global_state import GLOBAL_STATE_LOCK
from hf_gpt1_lstm.utils.messages import format_argument

logger = logging.getLogger(__name__)


RELEASED_GPT1 = "openai-community/openai-gpt"
CELLS = ("lstm", "gru", "rnn")
TEXT_MODELS: dict[str, type[PreTrainedConfig]] = {**dict.fromkeys(CELLS, LSTMConfig), "gpt1": GPT1Config}

# The fields of a pretrained config that describe its task. A new run resets them.
TASK_FIELDS = (
    *("architectures", "task_format", "data_format", "problem_type", "id2label", "label2id"),
    *("score_mean", "score_std", "logit_temperature", "logit_bias", "task_specific_params", "dtype"),
    *("pool_layers", "label_smoothing", "ngram_weight", "linear_ngram_count", "ngram_overlap"),
)
HEAD_SUFFIXES = tuple(suffix for suffix in TASK_SUFFIXES if suffix != "ForCausalLM")
# Changing these would drop or misinterpret trained weights, some without any mismatch in size.
SHAPE_FIELDS = {"n_layer", "n_head", "n_embd", "n_positions", "cell", "embedding_size", "hidden_size"}
SHAPE_FIELDS |= {"num_hidden_layers", "encoder_layers", "tie_word_embeddings", "copying"}
SHAPE_FIELDS |= {"bidirectional", "matches_pairs", "matcher_size", "ngram_count"}


# The keys are the maximum token counts of the training data.
RECURRENT_SIZES = {
    100_000: {"embedding_size": 128, "hidden_size": 256, "num_hidden_layers": 1},
    500_000: {"embedding_size": 256, "hidden_size": 512, "num_hidden_layers": 1},
    float("inf"): {"embedding_size": 256, "hidden_size": 768, "num_hidden_layers": 1},
}
TRANSFORMER_SIZES = {
    100_000: {"n_layer": 2, "n_head": 4, "n_embd": 128},
    5_000_000: {"n_layer": 4, "n_head": 4, "n_embd": 256},
    100_000_000: {"n_layer": 6, "n_head": 8, "n_embd": 512},
    float("inf"): {"n_layer": 12, "n_head": 12, "n_embd": 768},
}


@dataclass(frozen=True)
class ModelSource:
    name: str
    config_class: type[PreTrainedConfig]
    pretrained_config: PreTrainedConfig | None  # None when training from scratch
    cell: str | None = None  # of the recurrent layers that are trained from scratch
    # Of the checkpoint that a run resumes from.
    resumed_tokenizer: TokenizersBackend | None = field(default=None, kw_only=True)

    @classmethod
    def from_name(cls, name: str | os.PathLike, architectures: Mapping[str, type[PreTrainedConfig]]) -> Self:
        """`name` is a key of `architectures`, or a pretrained model of one of its config classes."""
        if isinstance(name, str) and name in architectures:
            return cls(name, architectures[name], None, name if name in CELLS else None)
        if isinstance(name, str) and name in TEXT_MODELS:
            raise InputError(f"This task has no {name} model. Choose from: {', '.join(architectures)}.")
        config = load_config(name := pin_model_name(name))
        if type(config) not in architectures.values():
            raise InputError(
                f"{name} is a {config.model_type} model, which cannot be trained for this task. "
                f"Pass a pretrained model that can, or one of {', '.join(architectures)} to train from scratch."
            )
        return cls(name, type(config), config)

    @property
    def is_on_hub(self) -> bool:
        return self.pretrained_config is not None and not Path(self.name).exists()

    @property
    def public_name(self) -> str:
        """The name without any local path."""
        is_directory = self.pretrained_config is not None and not self.is_on_hub
        return Path(self.name).resolve().name if is_directory else str(self.name)

    @property
    def revision(self) -> str | None:
        """The branch, tag or commit that was requested, unless it is the default."""
        revision = self.name.snapshot.revision if isinstance(self.name, PinnedHubId) else None
        return None if revision in (None, "main") else str(revision)

    @property
    def is_recurrent(self) -> bool:
        return self.config_class is not GPT1Config

    @property
    def is_pretrained_gpt1(self) -> bool:
        return isinstance(self.pretrained_config, GPT1Config)

    def is_bidirectional(self, overrides: Mapping[str, Any]) -> bool:
        """Under a task head. From scratch a recurrent model is, unless `overrides` configure a causal one."""
        if self.pretrained_config is not None:
            return getattr(self.pretrained_config, "bidirectional", False)
        is_causal = overrides.get("lm_coef") or "read_twice" in overrides
        return self.is_recurrent and overrides.get("bidirectional", not is_causal)

    @property
    def pretrained_vocab_size(self) -> int:
        """The number of token ids that have trained embeddings."""
        return self.pretrained_config.vocab_size if isinstance(self.pretrained_config, self.config_class) else 0

    def get_config_types(self) -> dict[str, Any]:
        """The type of each config field that a user may set, under its aliases too."""
        inherited = {field.name for field in fields(PreTrainedConfig)}  # transformers' own switches, such as dtype
        types = {field.name: field.type for field in fields(self.config_class) if field.name not in inherited}
        types["problem_type"] = str | None
        return types | {alias: types[name] for alias, name in self.config_class.attribute_map.items()}

    def get_default_model_size(self, token_count: int) -> dict[str, Any]:
        sizes: dict[float, Any] = RECURRENT_SIZES if self.is_recurrent else TRANSFORMER_SIZES
        return next(size for max_token_count, size in sizes.items() if token_count <= max_token_count)

    def require_known_text(self, name: str, unknown_count: int, token_count: int) -> None:
        """Raise `InputError` if most tokens are `<unk>`: training would run, and learn nothing."""
        if unknown_count <= token_count / 2:
            return
        remedy = "Raise vocab_size, or set vocabulary=bpe."
        if self.pretrained_config is not None:
            alternatives = " or ".join(format_argument("model", name) for name in ("lstm", "gpt1"))
            remedy = f"{self.name} cannot read this text. Use {alternatives}, which learn a vocabulary."
        fraction = unknown_count / token_count
        raise InputError(f"{name}: {fraction:.0%} of the tokens are unknown to the vocabulary. {remedy}")

    def build_tokenizer(self, lines: Iterable[str], settings: TrainingConfig) -> TokenizersBackend:
        """The pretrained tokenizer, extended for `lines`, or one that is learned from `lines`."""
        if self.resumed_tokenizer is not None:
            return self.resumed_tokenizer
        if not self.pretrained_vocab_size:
            return build_tokenizer(lines, settings.vocabulary, settings.vocab_size, settings.min_count, max_length=None)
        if settings.vocabulary != "auto":
            raise InputError(
                f"{self.name} keeps its own vocabulary, so vocabulary cannot be set. "
                f"It applies to training from scratch, as with {format_argument('model', 'lstm')}."
            )
        tokenizer = load_tokenizer(self.name)
        if settings.extend_vocabulary:
            extend_vocabulary(tokenizer, lines, settings.vocab_size, settings.min_count)
        return tokenizer

    def build_config(
        self, tokenizer: TokenizersBackend, default_size: dict[str, Any], overrides: dict[str, Any]
    ) -> PreTrainedConfig:
        """The pretrained config, or `default_size` when training from scratch, updated with `overrides`."""
        overrides = {self.config_class.attribute_map.get(name, name): value for name, value in overrides.items()}
        if not isinstance(self.pretrained_config, self.config_class):
            values = {"vocab_size": len(tokenizer), **default_size} | ({"cell": self.cell} if self.cell else {})
        else:
            values = {key: value for key, value in self.pretrained_config.to_dict().items() if key not in TASK_FIELDS}
            values["vocab_size"] = max(values["vocab_size"], len(tokenizer))
            for name in SHAPE_FIELDS & overrides.keys():
                if overrides[name] != values.get(name):
                    raise InputError(
                        f"{self.name} has {name}={values.get(name)}, and a trained model's shape cannot be changed. "
                        f"Omit {name}, or train from scratch."
                    )
        values |= {name: getattr(tokenizer, name) for name in ("bos_token_id", "pad_token_id")}
        return build_config(self.config_class, values | overrides)

    def get_head_config(self, auto_class: type, task_name: str) -> PreTrainedConfig | None:
        """The pretrained config, if its model has this task's head. Under `Trainer`, `task_format` may be unset."""
        config, suffix = self.pretrained_config, auto_class.__name__.removeprefix("AutoModel")
        has_head = any(name.endswith(suffix) for name in getattr(config, "architectures", None) or ())
        return config if has_head and getattr(config, "task_format", None) in (None, task_name) else None

    def build_model(self, auto_class: Any, config: PreTrainedConfig, keeps_head: bool = False) -> PreTrainedModel:
        """With `keeps_head`, the pretrained head's rows are the first rows of the new head."""
        if (pretrained_config := self.pretrained_config) is None:
            with GLOBAL_STATE_LOCK:
                return auto_class.from_config(config)
        stored_config = copy.deepcopy(config)
        stored_config.vocab_size = pretrained_config.vocab_size
        if keeps_head:
            stored_config.id2label, stored_config.label2id = pretrained_config.id2label, pretrained_config.label2id
            stored_config.linear_ngram_count = getattr(pretrained_config, "linear_ngram_count", 0)
            stored_config.ngram_overlap = getattr(pretrained_config, "ngram_overlap", False)
        head_prefixes = "score.", "pooler."
        model = load_weights(auto_class, self.name, stored_config, optional_prefixes=head_prefixes)
        with GLOBAL_STATE_LOCK:
            if hasattr(model, "score"):
                _replace_head(model, config, keeps_head)
            resize_embeddings(model, config.vocab_size, config.pad_token_id)
        if not keeps_head and any(name.endswith(HEAD_SUFFIXES) for name in pretrained_config.architectures or ()):
            logger.warning("%s was trained for another task or other labels, so its head is not kept.", self.name)
        if model.can_generate():
            model.generation_config = GenerationConfig.from_model_config(config)  # the saved one is for the old task
        return model


@torch.no_grad()
def _replace_head(model: PreTrainedModel, config: PreTrainedConfig, keeps_rows: bool) -> None:
    """Give `model` a head for the labels of `config`, which begins with the old head's rows if `keeps_rows`."""
    old_head = model.get_submodule("score")
    assert isinstance(old_head, torch.nn.Linear)
    model.config.id2label, model.config.label2id = config.id2label, config.label2id
    row_count = 1 if old_head.out_features == 1 else len(config.id2label or ())  # a score or an option has one output
    model.score = torch.nn.Linear(old_head.in_features, row_count, bias=old_head.bias is not None)
    model._init_weights(model.score)
    for name, parameter in model.score.named_parameters() if keeps_rows else ():
        parameter[: old_head.out_features] = getattr(old_head, name)
    if hasattr(model, "ngram_score"):
        model.get_submodule("ngram_score").append_classes(row_count)  # type: ignore[operator]


def warn_on_unknown_text(name: str, unknown_count: int, token_count: int) -> None:
    """Inference only warns, so that every row gets a result."""
    if unknown_count > token_count / 2:
        problem = f"{unknown_count / token_count:.0%} of the tokens in {name} are unknown to the vocabulary."
        logger.warning("%s The results are unreliable: use a model that was trained on such text.", problem)
