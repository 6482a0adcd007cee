"""What every model shares: saving and loading as remote code, generation, and input validation."""

import copy
import os
import shutil
import sys
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel, StopStringCriteria
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import logging

from .kernels_linear import Linear, use_prepacked_weights
from .kernels_ops import is_tracing
from .peft_utils import AdapterMixin, find_adapter, load_adapter_base

IGNORE_INDEX = -100
MODULE_PREFIX = __name__.removesuffix("modeling_utils")  # of this package's models, or of their copy in a repository
MODEL_TAG = "hf-gpt1-lstm"
HEAD_PARAMETER_PREFIXES = ("score.", "pooler.", "lm_head.")
# Read with the weights, so that the package's functions find the matching tokenizer after the directory has changed.
TOKENIZER_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"]
TOKENIZER_FILES += ("special_tokens_map.json", "added_tokens.json", "processor_config.json", "preprocessor_config.json")
TASK_SUFFIXES = "ForCausalLM", "ForSequenceClassification", "ForMultipleChoice", "ForTokenClassification"
# By the suffix of a class's name: GPT1 + ForCausalLM.
AUTO_CLASSES = {suffix: f"AutoModel{suffix}" for suffix in TASK_SUFFIXES}
AUTO_CLASSES |= {"Model": "AutoModel", "ForConditionalGeneration": "AutoModelForSeq2SeqLM"}

INIT_REMEDY = "`create_checkpoint` (`gpt1-lstm init`) writes a model and a tokenizer that need no preparation."

logger: Any = logging.get_logger(__name__)


def list_auto_classes(model_class: Any) -> list[str]:
    """The names of the Auto classes that load `model_class`. A user's subclass has none."""
    if not getattr(model_class, "__module__", "").startswith(MODULE_PREFIX) or model_class.config_class is None:
        return []
    name = AUTO_CLASSES.get(model_class.__name__.removeprefix(model_class.config_class.__name__.removesuffix("Config")))
    if name and model_class.main_input_name == "pixel_values":
        return ["AutoModelForImageTextToText", "AutoModelForCausalLM"]  # transformers' captioning guide uses the second
    return [name] if name else []


def convert_upstream_config(config: Any, config_class: Any) -> Any:
    """An `OpenAIGPTConfig` as a `GPT1Config`, which has the same fields and more. Any other is returned as it is."""
    if type(config).__name__ != "OpenAIGPTConfig" or config_class.model_type != "gpt1":
        return config
    return config_class.from_dict(config.to_dict() | {"model_type": config_class.model_type})


class RemoteCodePreTrainedModel(AdapterMixin, PreTrainedModel):
    """The base of every model class. A saved directory also loads without this package, as remote code."""

    _auto_class: Any
    supports_gradient_checkpointing = True
    has_new_head = False  # whether `from_pretrained` initialized the task head

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Saving a class that has an Auto class copies its file, and the files that it imports. A user's subclass
        # gets none, since its file may be their whole training script.
        cls._auto_class = next(iter(list_auto_classes(cls)), None)

    def __init__(self, config: PreTrainedConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(convert_upstream_config(config, self.config_class), *args, **kwargs)
        self.add_model_tags(MODEL_TAG)

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        if type(new_embeddings) is nn.Linear:  # as `resize_token_embeddings` creates it
            new_embeddings.__class__ = Linear
        super().set_output_embeddings(new_embeddings)

    def update_auto_map(self) -> None:
        """transformers would map only this head, and keep the entries of the directory that the model came from."""
        vars(self.config).pop("auto_map", None)
        if self._auto_class is not None:
            classes: dict[str, Any] = {"AutoConfig": self.config_class}
            for member in vars(sys.modules[self.__module__]).values():
                if getattr(member, "config_class", None) is self.config_class:
                    classes |= dict.fromkeys(list_auto_classes(member), member)
            self.config.auto_map = {
                name: f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}" for name, cls in classes.items()
            }

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        self.update_auto_map()
        if self._hf_peft_config_loaded and kwargs.get("is_main_process", True):  # only the adapter's weights are saved
            self.save_adapter_metadata(save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)
        for path in Path(save_directory).glob("model*.safetensors"):  # written with mode 0600, whatever the umask
            shutil.copymode(path.with_name("config.json"), path)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """As for any model, except that pickled weights are not read, and only a new head may be missing.

        `use_safetensors=False` and `ignore_mismatched_sizes=True` disable the two checks.
        """
        if kwargs.get("use_safetensors") is None:
            kwargs["use_safetensors"] = True
        # A memory-mapped weight would change if its file were overwritten. Files in the Hub cache never are.
        is_local = bool(args and args[0]) and Path(args[0]).is_dir()
        kwargs.setdefault("disable_mmap", is_local or None)
        output_loading_info, kwargs["output_loading_info"] = kwargs.get("output_loading_info"), True
        kwargs["config"] = convert_upstream_config(kwargs.get("config"), cls.config_class)
        model: Any
        if args and (adapter := find_adapter(args[0], kwargs)):
            adapter_name = kwargs.pop("adapter_name", "default")
            model = load_adapter_base(cls, adapter, kwargs)
            options = {"adapter_kwargs": adapter.options, "use_safetensors": kwargs["use_safetensors"]}
            loading_info = model.load_adapter(adapter.name, adapter_name, **options).to_dict()
        else:
            model, loading_info = super().from_pretrained(*args, **kwargs)  # type: ignore[misc]
        if is_local:
            paths = (Path(args[0], kwargs.get("subfolder", ""), name) for name in TOKENIZER_FILES)
            model.tokenizer_files = {path.name: path.read_bytes() for path in paths if path.is_file()}
        elif revision := kwargs.get("revision"):  # for the package's functions to read the same commit's tokenizer
            model.hub_revision = getattr(revision, "resolved", revision)
        optional_prefixes = () if model.config.architectures == [cls.__name__] else HEAD_PARAMETER_PREFIXES
        missing_keys = sorted(key for key in loading_info["missing_keys"] if not key.startswith(optional_prefixes))
        if missing_keys and not kwargs.get("ignore_mismatched_sizes"):
            raise OSError(
                f"The weights of {model.name_or_path} do not fit its config. Missing tensors: {len(missing_keys)}, "
                f"including {missing_keys[:3]}. To initialize them randomly, pass ignore_mismatched_sizes=True."
            )
        model.has_new_head = "score.weight" in loading_info["missing_keys"]
        if model.has_new_head and model.config.pool_layers:  # random weights on so many features are slow to unlearn
            nn.init.zeros_(model.score.weight)
        return (model, loading_info) if output_loading_info else model


class ClosedVocabularyStopStrings(StopStringCriteria):
    """transformers decodes each token after "abcdef" to find its spacing, which fails if that encodes to <unk>."""

    @staticmethod
    def clean_tokenizer_vocab(
        tokenizer: Any, static_prefix: str = "abcdef", stop_string_matching_mode: str | None = None
    ) -> Any:
        prefixes = filter(str.isalnum, [static_prefix, *sorted(tokenizer.get_vocab())])
        decodable = (text for text in prefixes if text in tokenizer.convert_tokens_to_string(tokenizer.tokenize(text)))
        prefix = next(decodable, static_prefix)
        return StopStringCriteria.clean_tokenizer_vocab(tokenizer, prefix, stop_string_matching_mode)


class PrepackedGenerationMixin(GenerationMixin):
    """`generate` with prepacked weights, and with `stop_strings` for word and character vocabularies."""

    @wraps(GenerationMixin.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self.config, "task_format", None) == "summarization":
            validate_adapter_tokenizer(self, args[0] if args else kwargs.get("input_ids", kwargs.get("inputs")))
        with use_prepacked_weights(self):
            return super().generate(*args, **kwargs)

    def _get_stopping_criteria(
        self: Any, generation_config: Any, stopping_criteria: Any, tokenizer: Any = None, **kwargs: Any
    ) -> Any:
        if generation_config.stop_strings is not None and tokenizer is not None:
            criterion = ClosedVocabularyStopStrings(tokenizer, generation_config.stop_strings)
            stopping_criteria = [*(stopping_criteria or ()), criterion]
            generation_config = copy.copy(generation_config)
            generation_config.stop_strings = None
        return super()._get_stopping_criteria(generation_config, stopping_criteria, tokenizer, **kwargs)  # type: ignore[misc]


def validate_model_inputs(
    input_ids: Tensor | None, inputs_embeds: Tensor | None, axes: tuple[str, ...] = ("batch", "length")
) -> Tensor:
    """Return whichever of `input_ids` and `inputs_embeds` was passed."""
    inputs = input_ids if inputs_embeds is None else inputs_embeds
    if inputs is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    name, axes = ("input_ids", axes) if inputs_embeds is None else ("inputs_embeds", (*axes, "width"))
    if inputs.ndim != len(axes) or inputs.numel() == 0:
        raise ValueError(f"{name} has shape {tuple(inputs.shape)}, but must be a non-empty ({', '.join(axes)}).")
    return inputs


def validate_adapter_tokenizer(model: Any, input_ids: Tensor | None) -> None:
    """For an adapter on the Hub, `pipeline` loads the base model's tokenizer, which may lack the control tokens."""
    if not model._hf_peft_config_loaded or not model.config.control_token_ids or input_ids is None or is_tracing():
        return
    if not (input_ids == (start_id := model.config.control_token_ids[0])).any():
        raise ValueError(
            f"input_ids lacks the start token, id {start_id}, that the adapter was trained with. Use the adapter's "
            "tokenizer instead of the base model's: pass tokenizer=AutoTokenizer.from_pretrained(ADAPTER) to pipeline."
        )


def find_sequence_starts(attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor | None:
    """(B, L): true where a packed row starts another sequence; None if no row is packed.

    `DataCollatorWithFlattening` passes no `attention_mask`, and restarts `position_ids` at 0.
    """
    if attention_mask is not None or position_ids is None or position_ids.shape[-1] == 1:
        return None
    sequence_starts = F.pad(position_ids[..., 1:] == 0, (1, 0))
    return sequence_starts if is_tracing() or sequence_starts.any() else None


# The functions below reject batches from `Trainer` and its collators that would silently give a wrong loss.


def is_trainer_batch(kwargs: dict[str, Any]) -> bool:
    """`Trainer` counts the labels in a tensor, and the package's own loop in a number."""
    return isinstance(kwargs.get("num_items_in_batch"), Tensor) and not is_tracing()


def validate_token_ids(model: PreTrainedModel, *batches: Tensor | None) -> None:
    """An id without an embedding would raise a bare `IndexError`, or a device-side assertion."""
    max_id = max((int(ids.max()) for ids in batches if ids is not None), default=0)
    if max_id >= model.config.vocab_size:
        remedy = "`model.resize_token_embeddings(len(tokenizer))`"
        remedy = "`model.add_task_tokens(tokenizer)`" if hasattr(model, "add_task_tokens") else remedy
        raise ValueError(
            f"The batch has the token id {max_id}, but config.vocab_size={model.config.vocab_size}. Use the tokenizer "
            f"of the model's checkpoint. If you added tokens to it, call {remedy}, in `model_init` too. {INIT_REMEDY}"
        )


def validate_task_template(model: Any, input_ids: Tensor, attention_mask: Tensor) -> None:
    """A head needs a tokenizer that separates pairs and, after `add_task_tokens`, one that ends rows with `extract`."""
    config = model.config
    if config.control_token_ids:
        extract_id = config.control_token_ids[-1]
        if not ((input_ids == extract_id).any(dim=-1) | ~attention_mask.any(dim=-1)).all():
            raise ValueError(
                f"A row of input_ids lacks the extract token, id {extract_id}. Encode the data with the tokenizer of "
                "the model's checkpoint, with add_special_tokens=True, and after any call of `add_task_tokens`."
            )
    elif model.has_new_head and config.delimiter_token_id is None and config.sep_token_id is None:
        raise ValueError(
            f"The tokenizer of {model.name_or_path} joins a pair of texts with no delimiter. Call "
            "`model.add_task_tokens(tokenizer)` before encoding the data or, if your inputs have a delimiter or "
            f"need none, set config.sep_token_id = tokenizer.eos_token_id. {INIT_REMEDY}"
        )


def validate_trainable_head(model: Any) -> None:
    """An adapter that was saved without a head freezes the model's head, even a randomly initialized one."""
    is_adapting_new_head = model.training and model.has_new_head and getattr(model, "peft_config", None)
    if is_adapting_new_head and not any(weight.requires_grad for weight in model.score.parameters()):
        raise ValueError(
            "The head `score` is newly initialized and frozen, since the adapter's modules_to_save omits it. Merge "
            "the adapter with merge_and_unload(), save the result, and fine-tune that model."
        )


def validate_packing(
    attention_mask: Tensor | None, position_ids: Tensor | None, kwargs: dict[str, Any], allow_packing: bool = False
) -> None:
    if is_tracing() or attention_mask is not None:
        return
    if position_ids is None:
        is_packed = is_unmarked = kwargs.get("seq_idx") is not None or kwargs.get("cu_seq_lens_q") is not None
    else:
        first_positions = position_ids[..., 1:][position_ids.diff() <= 0]
        is_packed, is_unmarked = len(first_positions) > 0, bool(first_positions.any())
    if is_unmarked:
        raise ValueError(
            "The sequences of a packed row need position_ids that restart at 0. Keep the collator's defaults, "
            "return_position_ids=True and position_ids_start=0."
        )
    if is_packed and not allow_packing:
        raise ValueError(
            "position_ids marks several sequences in a row, but this model takes one example per row. Use a padding "
            "collator instead of DataCollatorWithFlattening."
        )


def is_loss_computed_externally(labels: Tensor | None, kwargs: dict[str, Any]) -> bool:
    """With `label_smoothing_factor` or `compute_loss_func`, `Trainer` passes `num_items_in_batch` without `labels`."""
    return labels is None and kwargs.get("num_items_in_batch") is not None


def create_external_loss_error(consequence: str, remedy: str = "") -> ValueError:
    return ValueError(
        "forward received num_items_in_batch without labels. With label_smoothing_factor or compute_loss_func, "
        f"Trainer replaces the model's loss, which {consequence}. Leave both unset{remedy}."
    )


def validate_causal_lm_batch(
    model: PreTrainedModel, input_ids: Tensor | None, attention_mask: Tensor | None, labels: Tensor | None, kwargs: dict
) -> None:
    if is_trainer_batch(kwargs):
        validate_token_ids(model, input_ids)
    if is_loss_computed_externally(labels, kwargs):
        if model.config.task_format == "summarization":
            raise create_external_loss_error("drops the weight lm_coef of the source tokens")
        if (name := type(model).__name__) not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
            remedy = f", or add {name!r} to transformers' MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"
            raise create_external_loss_error("leaves the labels of an unregistered class unshifted", remedy)
    pad_token_id = model.config.pad_token_id
    if input_ids is None or labels is None or attention_mask is None or pad_token_id is None or is_tracing():
        return
    # `DataCollatorForLanguageModeling` masks every pad token, and a tokenizer may pad with its unknown token.
    is_pad_token = input_ids == pad_token_id
    is_masked = attention_mask.shape == input_ids.shape and torch.equal(labels == IGNORE_INDEX, is_pad_token)
    if is_masked and (is_pad_token & attention_mask.bool()).any():
        logger.warning_once(
            f"pad_token_id={pad_token_id} occurs in the text with the label -100, so the loss omits those tokens. "
            "`hf_gpt1_lstm.add_pad_token(model, tokenizer)` adds a separate pad token."
        )


def get_loss_denominator(target_count: Tensor, labels: Tensor, num_items_in_batch: Tensor | float | None) -> Any:
    """The divisor of a loss that is summed over `target_count` of the `labels`."""
    if num_items_in_batch is None:
        return target_count.clamp(min=1)
    # Trainer's count is a tensor, and includes labels that the model ignores. Any other count is used as it is.
    if not isinstance(num_items_in_batch, Tensor) or target_count == (label_count := (labels != IGNORE_INDEX).sum()):
        return num_items_in_batch
    if num_items_in_batch in (target_count, label_count):  # this batch is the whole update
        return target_count.clamp(min=1)
    raise ValueError(
        f"num_items_in_batch={int(num_items_in_batch)} includes {int(label_count - target_count)} labels of this batch "
        "that the loss ignores, so with gradient accumulation or several processes the loss would be too small. Pad "
        "on the right, and set the labels of padding and of a summarization source to -100."
    )
