"""The heads, over either backbone: sections 3.1 to 3.3 of the GPT-1 paper.

An example is R rows: a text's chunks, a pair's two orders, or a question's options. B: examples, L: length, D: width.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput, can_return_tuple

from .batch_layout import BatchLayout, create_batch_layout
from .cache_utils import resolve_cache
from .configuration_utils import HeadsConfig, resolve_config_flag
from .kernels_ops import dropout, sample_dropout_mask
from .layer_pooling import LayerPooler
from .linear_terms import LinearTerm, build_linear_term
from .losses import Candidates, Losses, add_auxiliary_loss, compute_auxiliary_loss, compute_causal_lm_loss
from .modeling_utils import (
    IGNORE_INDEX,
    PrepackedGenerationMixin,
    create_external_loss_error,
    get_loss_denominator,
    is_loss_computed_externally,
    is_trainer_batch,
    validate_adapter_tokenizer,
    validate_causal_lm_batch,
    validate_model_inputs,
    validate_packing,
    validate_task_template,
    validate_token_ids,
    validate_trainable_head,
)
from .ngrams import NgramExtractor, Ngrams, resize_spellings
from .task_tokens import prepare_for_task


class BaseHead(PreTrainedModel):
    """A backbone and its vocabulary projection. A model family implements the two `build_` methods."""

    config: Any  # the family's subclass of HeadsConfig
    reads_all_layers = False

    def __init__(self, config: HeadsConfig) -> None:
        super().__init__(config)
        self.add_module(self.base_model_prefix, self.build_backbone())
        self.lm_head = self.build_lm_head()
        # With `config.tie_word_embeddings`, the projection is the embedding matrix `We`.
        embedding_name = f"{self.base_model_prefix}.{self.base_model._input_embed_layer}"
        self._tied_weights_keys = {} if self.lm_head is None else {"lm_head.weight": f"{embedding_name}.weight"}

    def build_backbone(self) -> nn.Module:
        raise NotImplementedError

    def build_lm_head(self) -> Any:
        raise NotImplementedError

    def add_task_tokens(self, tokenizer: Any) -> None:
        """Make `tokenizer` give `start text extract` and `start a delimiter b extract`, and embed the new tokens."""
        prepare_for_task(self, tokenizer)

    def run_backbone(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> tuple[Any, BatchLayout]:
        """The backbone's output, and the layout that it used. Also takes `prefix_group_size`."""
        inputs = validate_model_inputs(input_ids, kwargs.get("inputs_embeds"))
        kwargs |= {"cache": resolve_cache(kwargs.get("cache"), kwargs), "return_dict": True}
        layout = create_batch_layout(self.config, inputs, attention_mask, **kwargs)
        if self.reads_all_layers:  # after selecting the layout, which this flag would restrict to the padded one
            kwargs["output_hidden_states"] = True
        return self.base_model(input_ids, attention_mask, layout=layout, **kwargs), layout


@dataclass
class LanguageModelOutput(CausalLMOutputWithPast):
    """With `task_format="summarization"`, also the two terms of the loss."""

    task_loss: Tensor | None = None
    lm_loss: Tensor | None = None


class CausalLMHead(BaseHead, PrepackedGenerationMixin):
    """Equation 2: `P(next token) = softmax(h·Weᵀ)`."""

    def __init__(self, config: HeadsConfig) -> None:
        super().__init__(config)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,  # (B, L)
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,  # (B, L), shifted by the loss; `shift_labels` are not
        cache: Cache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,  # how many of the last positions, or which; 0 keeps all
        return_logits: bool = True,  # with labels, False selects the faster fused loss
        candidates: Candidates | None = None,  # for a sampled softmax
        token_type_ids: Tensor | None = None,  # named, or Trainer would drop the column
        **kwargs: Any,
    ) -> LanguageModelOutput:
        labels = kwargs.get("shift_labels") if labels is None else labels
        validate_packing(attention_mask, position_ids, kwargs, allow_packing=True)
        validate_causal_lm_batch(self, input_ids, attention_mask, labels, kwargs)
        inputs = {"position_ids": position_ids, "inputs_embeds": inputs_embeds, "token_type_ids": token_type_ids}
        use_cache = False if use_cache is None and labels is not None else use_cache
        kwargs |= {"cache": cache, "use_cache": use_cache}
        output, layout = self.run_backbone(input_ids, attention_mask, **inputs, **kwargs)
        hidden_states = output.last_hidden_state  # (B, L, D)

        logits, losses = None, {}
        if labels is None or return_logits:
            logits = self._compute_logits(hidden_states, layout, logits_to_keep)
        if labels is not None:
            batch = input_ids, attention_mask, position_ids, labels, candidates
            losses = compute_causal_lm_loss(self.config, self.lm_head, hidden_states, logits, layout, *batch, **kwargs)
        extras = {name: output.get(name) for name in ("cache", "hidden_states", "attentions")}
        return LanguageModelOutput(logits=logits, **losses, **extras)

    def _compute_logits(self, hidden_states: Tensor, layout: BatchLayout, logits_to_keep: int | Tensor) -> Tensor:
        if isinstance(logits_to_keep, Tensor):
            return self.lm_head(hidden_states[:, logits_to_keep])
        if logits_to_keep:
            return self.lm_head(hidden_states[:, -logits_to_keep:])
        return layout.unpack_tokens(self.lm_head(layout.pack_tokens(hidden_states)))


@dataclass
class TaskOutput(ModelOutput):
    """`loss = task_loss + lm_coef * lm_loss`. At `lm_coef = 0` there is no `lm_loss`."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    task_loss: Tensor | None = None
    lm_loss: Tensor | None = None


@dataclass
class BackboneOutput:
    """A batch of examples, after the backbone."""

    input_ids: Tensor | None  # (B, R, L)
    attention_mask: Tensor  # (B, R, L), false at padding
    layout: BatchLayout
    output: Any  # a BaseModelOutputWithPast of B·R rows

    def get_extract_states(self) -> Tensor:
        """(B, R, D): the state at each row's last token, which the tokenizer's template makes `extract`."""
        if (pooled := self.output.get("pooler_output")) is not None:  # of a bidirectional encoder
            return pooled.unflatten(0, (self.attention_mask.shape[0], -1))
        last_indices = self.attention_mask.flatten(0, 1).cumsum(dim=1).argmax(dim=1)
        row_indices = torch.arange(last_indices.shape[0], device=last_indices.device)
        return self.output.last_hidden_state[row_indices, last_indices].unflatten(0, self.attention_mask.shape[:2])


class TaskHead(BaseHead):
    """A head that is fine-tuned on `L_task + λ·L_lm`. A subclass implements `build_examples` and `compute_logits`."""

    input_axes: tuple[str, ...] = ("batch", "length")

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,  # `input_axes`
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        cache: Cache | None = None,  # named, or PEFT's prefix tuning would bypass the head
        **kwargs: Any,
    ) -> TaskOutput:
        encoded = self.encode_inputs(input_ids, attention_mask, token_type_ids, cache=cache, **kwargs)
        logits = self.calibrate_logits(self.compute_logits(encoded))
        losses = self._compute_losses(encoded, logits, labels, kwargs)
        extras = {name: encoded.output.get(name) for name in ("hidden_states", "attentions")}
        if not resolve_config_flag(self.config, "output_hidden_states", kwargs.get("output_hidden_states")):
            del extras["hidden_states"]
        return TaskOutput(logits=logits, **losses, **extras)

    def encode_inputs(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> BackboneOutput:
        inputs = self._collect_inputs(input_ids, attention_mask, token_type_ids, kwargs)
        if input_ids is not None and is_trainer_batch(kwargs):
            validate_token_ids(self, input_ids)
            validate_task_template(self, input_ids, inputs["attention_mask"][..., -input_ids.shape[-1] :])
            validate_trainable_head(self)
        validate_adapter_tokenizer(self, input_ids)
        return self._encode_examples(self.build_examples(inputs), kwargs)

    def build_examples(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each input as (B, R, L, ...)."""
        return inputs

    def compute_logits(self, encoded: BackboneOutput) -> Tensor:
        raise NotImplementedError

    def calibrate_logits(self, logits: Tensor) -> Tensor:
        if (temperature := self.config.logit_temperature) == 1:
            return logits
        is_class = logits > torch.finfo(logits.dtype).min  # a fully masked option keeps its logit
        return (logits / temperature).where(is_class, logits)

    def _compute_losses(self, encoded: BackboneOutput, logits: Tensor, labels: Tensor | None, kwargs: dict) -> Losses:
        """Both terms are means over labels. For gradient accumulation, `num_items_in_batch` counts a whole update's."""
        if is_loss_computed_externally(labels, kwargs) and self.config.lm_coef > 0:
            raise create_external_loss_error("drops the auxiliary term", ", or set config.lm_coef = 0")
        if labels is None:
            return {}
        losses, is_labeled = self._compute_task_losses(logits, labels)
        label_count = kwargs.get("num_items_in_batch")
        if isinstance(label_count, Tensor):  # Trainer's count omits a regression score of -100
            label_count = label_count + is_labeled.sum() - (labels != IGNORE_INDEX).sum()
        label_count = is_labeled.sum().clamp(min=1) if label_count is None else label_count
        weights = is_labeled.reshape(len(logits), -1) / label_count
        rows = encoded.output.last_hidden_state, encoded.input_ids, encoded.attention_mask
        compute_lm_loss = partial(compute_auxiliary_loss, self.lm_head, *rows, weights.sum(dim=1), encoded.layout)
        return add_auxiliary_loss((losses.reshape(weights.shape) * weights).sum(), self.config.lm_coef, compute_lm_loss)

    def _collect_inputs(
        self, input_ids: Tensor | None, mask: Tensor | None, token_type_ids: Tensor | None, kwargs: dict[str, Any]
    ) -> dict[str, Tensor]:
        """The arguments that have a value for each token, with a boolean mask. Removes them from `kwargs`."""
        inputs = {name: kwargs.pop(name, None) for name in ("inputs_embeds", "position_ids")}
        validate_packing(mask, inputs["position_ids"], kwargs)
        tokens = validate_model_inputs(input_ids, inputs["inputs_embeds"], self.input_axes)
        if mask is None and input_ids is not None and self.config.pad_token_id is not None:
            # Trailing pad tokens are padding, as in transformers' classifiers.
            mask = (input_ids != self.config.pad_token_id).flip(-1).cumsum(dim=-1).flip(-1)
        elif mask is None:
            mask = tokens.new_ones(tokens.shape[: len(self.input_axes)])
        inputs |= {"input_ids": input_ids, "attention_mask": mask.bool(), "token_type_ids": token_type_ids}
        return {name: value for name, value in inputs.items() if value is not None}

    def _encode_examples(self, examples: dict[str, Tensor], kwargs: dict[str, Any]) -> BackboneOutput:
        """Run the backbone on tensors of shape (B, R, L, ...). An example's rows share their common prefix."""
        rows = {name: value.flatten(0, 1) for name, value in examples.items()}
        kwargs = kwargs | rows | {"use_cache": False, "prefix_group_size": examples["attention_mask"].shape[1]}
        output, layout = self.run_backbone(**kwargs)
        # With a cache, as in prefix tuning, the mask also covers the cached positions.
        attention_mask = examples["attention_mask"][..., -output.last_hidden_state.shape[1] :]
        return BackboneOutput(examples.get("input_ids"), attention_mask, layout, output)

    def _apply_dropout(self, states: Tensor) -> Tensor:
        """Dropout on (B, R, D) with one mask for an example's rows, so that it favours no option."""
        if not self.training:
            return states
        return states * sample_dropout_mask((len(states), 1, states.shape[-1]), self.config.classifier_dropout, states)

    def _compute_task_losses(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """One loss for each label, and a mask of the labels that the mean includes."""
        losses = F.cross_entropy(logits.movedim(-1, 1), labels, reduction="none")
        if self.training and self.config.label_smoothing:
            is_class = logits > torch.finfo(logits.dtype).min  # false for a fully masked option
            uniform_losses = -logits.log_softmax(dim=-1).where(is_class, 0).sum(dim=-1) / is_class.sum(dim=-1)
            losses = losses.lerp(uniform_losses, self.config.label_smoothing)
        if labels.is_floating_point():  # `num_items_in_batch` counts every entry of a target distribution
            losses = losses[:, None].expand_as(labels)
        return losses, labels != IGNORE_INDEX


class SequenceClassificationHead(TaskHead):
    """Equation 3: `P(y) = softmax(h_extract·Wy)`. With one label it predicts a score instead.

    With `config.pool_layers`, the pooled states of every layer replace `h_extract`. With
    `config.linear_ngram_count`, the scores of a linear model on n-grams are added.
    """

    def __init__(self, config: HeadsConfig) -> None:
        super().__init__(config)
        state_count = 2 if config.task_format == "similarity" and config.similarity_pooling == "concat" else 1
        feature_count = state_count * config.output_size
        self.reads_all_layers = config.pool_layers
        if config.pool_layers:
            self.pooler = LayerPooler(config.num_hidden_layers, config.output_size)
            feature_count = self.pooler.mean.numel()
        self.score = nn.Linear(feature_count, len(config.id2label or ()), bias=False)
        if config.linear_ngram_count:
            self.ngram_score = build_linear_term(config, NgramExtractor(config.vocab_size, config.linear_ngram_count))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, LayerPooler | LinearTerm | NgramExtractor):
            module.reset_buffers()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        embeddings = super().resize_token_embeddings(*args, **kwargs)
        resize_spellings(self)
        return embeddings

    def compute_logits(self, encoded: BackboneOutput) -> Tensor:
        logits = self.score(self.pool_states(encoded)).float()
        if self.config.linear_ngram_count:
            logits = logits + self.ngram_score(self.extract_ngrams(encoded))
        return logits * self.config.score_std + self.config.score_mean

    def extract_ngrams(self, encoded: BackboneOutput) -> Ngrams:
        """Those of all chunks of a text, or of a pair's first order. The bidirectional encoder already has them."""
        if (ngrams := encoded.output.get("ngrams")) and self.config.matches_pairs == self.config.ngram_overlap:
            return ngrams
        if encoded.input_ids is None:
            raise ValueError("config.linear_ngram_count needs input_ids. With inputs_embeds, set it to 0.")
        input_ids, mask, extractor = encoded.input_ids, encoded.attention_mask, self.ngram_score.extractor
        if self.config.ngram_overlap:
            return extractor(input_ids[:, 0], mask[:, 0], self.config.delimiter_token_id)
        return extractor(input_ids.flatten(1), mask.flatten(1))

    def pool_states(self, encoded: BackboneOutput) -> Tensor:
        """(B, features), with dropout."""
        if self.reads_all_layers:
            features = self.pooler(encoded.output.hidden_states, encoded.attention_mask)
            return dropout(features, self.config.classifier_dropout, self.training)
        states = self._apply_dropout(encoded.get_extract_states())  # (B, R, D)
        if self.config.task_format == "similarity":
            return states.flatten(1) if self.config.similarity_pooling == "concat" else states.sum(dim=1)
        is_chunk = encoded.attention_mask.any(dim=-1, keepdim=True)
        return states.where(is_chunk, 0).sum(dim=1) / is_chunk.sum(dim=1).clamp(min=1)

    def calibrate_logits(self, logits: Tensor) -> Tensor:
        """A head that was replaced by one for other labels does not use the old head's bias."""
        logits, bias = super().calibrate_logits(logits), self.config.logit_bias or ()
        return logits + logits.new_tensor(bias) if len(bias) == logits.shape[-1] else logits

    def build_examples(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """One row, the chunks of a text that exceeds the model's positions, or both orders of a similarity pair."""
        chunk_length = self.get_chunk_length()  # an exported graph serves every length
        if chunk_length and (torch.compiler.is_exporting() or inputs["attention_mask"].shape[1] > chunk_length):
            return split_into_chunks(inputs, chunk_length)
        if self.config.task_format != "similarity":
            return {name: value[:, None] for name, value in inputs.items()}
        if inputs.keys() != {"input_ids", "attention_mask"} or self.config.delimiter_token_id is None:
            raise ValueError(
                'task_format="similarity" takes only input_ids and attention_mask, and needs '
                "config.delimiter_token_id to swap the texts. `model.add_task_tokens(tokenizer)` sets it."
            )
        input_ids, mask = inputs["input_ids"], inputs["attention_mask"]
        swapped_ids = input_ids.gather(1, compute_swap_indices(input_ids, mask, self.config.delimiter_token_id))
        return {"input_ids": torch.stack([input_ids, swapped_ids], 1), "attention_mask": torch.stack([mask, mask], 1)}

    def get_chunk_length(self) -> int | None:
        """None for pairs, and for a model without a position limit."""
        is_single_text = self.config.task_format in (None, "classification")
        return getattr(self.config, "n_positions", None) if is_single_text else None

    def _compute_task_losses(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """`labels` is (B,), or (B, num_labels) for several labels, several scores or a target distribution."""
        config = self.config
        if config.problem_type is None:  # saved in the config, from which a pipeline selects its activation
            label_type = "multi_label" if labels.shape == logits.shape else "single_label"
            config.problem_type = "regression" if config.num_labels == 1 else f"{label_type}_classification"
        if config.problem_type == "regression":
            return ((logits - labels.reshape(logits.shape)) / config.score_std).square(), torch.ones_like(labels) > 0
        if config.problem_type == "multi_label_classification":
            smoothing = config.label_smoothing if self.training else 0
            targets = labels.float() * (1 - smoothing) + smoothing / 2
            return F.binary_cross_entropy_with_logits(logits, targets, reduction="none"), labels != IGNORE_INDEX
        is_distribution = labels.is_floating_point() and labels.shape == logits.shape
        return super()._compute_task_losses(logits, labels if is_distribution else labels.flatten())


def split_into_chunks(inputs: dict[str, Tensor], chunk_length: int) -> dict[str, Tensor]:
    """Turn each `start text extract` (B, L, ...) into the fewest equal `start chunk extract` (B, R, ...) that fit.

    A text's chunks do not depend on the batch. The rows that a shorter text does not need are fully masked.
    """
    mask, capacity = inputs["attention_mask"], chunk_length - 2
    length, arange = mask.shape[1], partial(torch.arange, device=mask.device)
    if any(value.shape[1] != length for value in inputs.values()):
        raise ValueError(f"With a cache, the input must fit in config.n_positions={chunk_length}. Truncate it.")
    token_counts = mask.sum(dim=1)[:, None, None]
    text_lengths = (token_counts - 2).clamp(min=0)
    chunk_counts = ((text_lengths + capacity - 1) // capacity).clamp(min=1)
    chunk_indices = arange((length + capacity - 1) // capacity)[:, None]
    offsets = arange(torch.sym_min(length, chunk_length))
    starts, ends = (text_lengths * index // chunk_counts for index in (chunk_indices, chunk_indices + 1))
    ranks = torch.where(offsets <= ends - starts, (starts + offsets) * (offsets > 0), token_counts - 1)
    indices_by_rank = torch.where(mask, arange(length), length).argsort(dim=1)
    indices = indices_by_rank.gather(1, ranks.clamp(0, length - 1).flatten(1)).view_as(ranks)
    chunk_mask = (offsets < token_counts.minimum(ends - starts + 2)) & (chunk_indices < chunk_counts)
    chunks = {name: value[arange(value.shape[0])[:, None, None], indices] for name, value in inputs.items()}
    return chunks | {"attention_mask": chunk_mask}


def compute_swap_indices(input_ids: Tensor, attention_mask: Tensor, delimiter_id: int) -> Tensor:
    """The indices (B, L) that turn `start a delimiter b extract` into `start b delimiter a extract`."""
    indices = torch.arange(input_ids.shape[1], device=input_ids.device)
    is_delimiter = (input_ids == delimiter_id) & attention_mask
    start = attention_mask.long().argmax(dim=1, keepdim=True)
    delimiter = is_delimiter.long().argmax(dim=1, keepdim=True)
    extract = attention_mask.cumsum(dim=1).argmax(dim=1, keepdim=True)
    new_delimiter = start + extract - delimiter
    swapped = torch.where(indices < new_delimiter, indices + delimiter - start, indices - new_delimiter + start)
    swapped = torch.where(indices == new_delimiter, delimiter, swapped)
    is_moved = (indices > start) & (indices < extract) & is_delimiter.any(dim=1, keepdim=True)
    return torch.where(is_moved, swapped, indices)


class MultipleChoiceHead(TaskHead):
    """One score for each option, and a softmax over the options. A fully masked option gets no probability."""

    input_axes = ("batch", "options", "length")

    def __init__(self, config: HeadsConfig) -> None:
        super().__init__(config)
        self.score = nn.Linear(config.output_size, 1, bias=False)
        self.post_init()

    def compute_logits(self, encoded: BackboneOutput) -> Tensor:
        logits = self.score(self._apply_dropout(encoded.get_extract_states())).squeeze(-1).float()  # (B, options)
        return logits.masked_fill(~encoded.attention_mask.any(dim=-1), torch.finfo(logits.dtype).min)

    def _compute_losses(self, encoded: BackboneOutput, logits: Tensor, labels: Tensor | None, kwargs: dict) -> Losses:
        if is_loss_computed_externally(labels, kwargs) and not encoded.attention_mask.any(dim=-1).all():
            raise create_external_loss_error("would give probability to fully masked options")
        return super()._compute_losses(encoded, logits, labels, kwargs)


class TokenClassificationHead(TaskHead):
    """A tag for each token.

    A causal model cannot attend to later words. With `read_twice` each row is followed by its own copy, and the
    tags are predicted from the copy, where the whole sentence precedes every token.
    """

    def __init__(self, config: HeadsConfig) -> None:
        super().__init__(config)
        self.score = nn.Linear(config.output_size, len(config.id2label or ()))
        self.post_init()

    def build_examples(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.config.read_twice:
            return {name: value[:, None] for name, value in inputs.items()}
        if "position_ids" in inputs:
            raise ValueError("config.read_twice=True computes its own positions. Pass no position_ids.")
        length = inputs.get("input_ids", inputs.get("inputs_embeds")).shape[1]  # type: ignore[union-attr]
        first_copy, mask = dict(inputs), inputs["attention_mask"]  # in prefix tuning, it also covers the prefix
        if position_count := getattr(self.config, "n_positions", None):  # a long row's first copy loses its beginning
            excess = mask.sum(dim=1, keepdim=True) + mask[:, -length:].sum(dim=1, keepdim=True) - position_count
            first_copy["attention_mask"] = mask & (mask.cumsum(dim=1) > excess)
        return {name: torch.cat([first_copy[name], value[:, -length:]], 1)[:, None] for name, value in inputs.items()}

    def compute_logits(self, encoded: BackboneOutput) -> Tensor:
        length = encoded.attention_mask.shape[-1] // (2 if self.config.read_twice else 1)
        states = dropout(encoded.output.last_hidden_state[:, -length:], self.config.classifier_dropout, self.training)
        return self.score(states).float()

    def _compute_losses(self, encoded: BackboneOutput, logits: Tensor, labels: Tensor | None, kwargs: dict) -> Losses:
        if labels is not None:
            mask = encoded.attention_mask[..., : labels.shape[1]]  # (B, 1, L)
            is_padding = ~encoded.attention_mask[:, 0, -labels.shape[1] :]
            unmasked_labels, labels = labels, labels.masked_fill(is_padding, IGNORE_INDEX)
            counts = (labels != IGNORE_INDEX).sum(), unmasked_labels, kwargs.get("num_items_in_batch")
            kwargs["num_items_in_batch"] = get_loss_denominator(*counts)
            # The auxiliary loss covers only the first copy: predicting the second would train the model to copy.
            encoded.attention_mask = F.pad(mask, (0, encoded.attention_mask.shape[-1] - labels.shape[1]))
        return super()._compute_losses(encoded, logits, labels, kwargs)
