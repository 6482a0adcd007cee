"""A recurrent decoder with additive attention (Bahdanau et al. 2015), under any encoder.

    h        = cell(embedding of the previous token, h)
    weights  = softmax(v · tanh(W [h; encoder_states]))
    context  = weights · encoder_states
    P(token) = softmax(norm(Wo [h; context]) · Weᵀ + b)

No h depends on a context, so training runs the cell over the whole target in one call. With `input_feeding`
the cell also reads the previous context. Further layers read `[h; context]` and replace h in the last line.

B: batch, S: source length, T: target length, M: the width of the encoder's states, A: the attention's.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput
from transformers.utils import can_return_tuple

from .cache_utils import DecoderCache, RecurrentCacheMixin, resolve_cache, should_use_cache
from .configuration_utils import DecoderConfig, resolve_config_flag
from .kernels_linear import Linear
from .kernels_ops import dropout, is_tracing, tanh_
from .losses import Candidates, compute_summed_loss, shift_left
from .modeling_utils import (
    IGNORE_INDEX,
    INIT_REMEDY,
    PrepackedGenerationMixin,
    RemoteCodePreTrainedModel,
    create_external_loss_error,
    is_loss_computed_externally,
    is_trainer_batch,
    validate_model_inputs,
    validate_packing,
    validate_token_ids,
)
from .recurrent_layers import build_recurrent_layers, run_layer
from .task_tokens import SUPPRESSED_TOKEN_BIAS


class ScaledEmbedding(nn.Embedding):
    """The rows are small, to serve as the softmax's weights. The usual factor of √size would saturate the cells."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.embedding_dim**0.25


class AdditiveAttention(GradientCheckpointingLayer):
    """`W [h; state]` is split into `query_proj(h) + key_proj(state)`, so that each half is computed once."""

    def __init__(self, query_size: int, memory_size: int, attention_size: int) -> None:
        super().__init__()
        self.query_proj = Linear(query_size, attention_size, bias=False)
        self.key_proj = Linear(memory_size, attention_size)
        self.score_proj = nn.Linear(attention_size, 1, bias=False)

    def forward(
        self,
        queries: Tensor,  # (B, T, H)
        keys: Tensor,  # (B, S, A), key_proj(memory)
        memory: Tensor,  # (B, S, M)
        memory_mask: Tensor,  # (B, S)
    ) -> tuple[Tensor, Tensor]:
        hidden = tanh_(self.query_proj(queries)[:, :, None] + keys[:, None])  # (B, T, S, A)
        scores = self.score_proj(hidden).squeeze(-1)  # (B, T, S)
        # A finite minimum keeps an all-padding row from becoming NaN.
        scores = scores.masked_fill(~memory_mask[:, None], torch.finfo(scores.dtype).min)
        weights = scores.softmax(dim=-1) * memory_mask[:, None]
        return weights @ memory, weights


class AttentionDecoder(nn.Module):
    def __init__(self, config: DecoderConfig, memory_size: int) -> None:
        super().__init__()
        self.config = config
        hidden_size = config.hidden_size
        input_sizes = [config.embedding_size + memory_size * config.input_feeding]
        input_sizes += [hidden_size + memory_size] * (config.num_hidden_layers - 1)
        self.bridge = Linear(memory_size, hidden_size)
        self.layers = build_recurrent_layers(config.cell, input_sizes, hidden_size)
        self.attention = AdditiveAttention(hidden_size, memory_size, config.attention_size)
        self.readout = Linear(hidden_size + memory_size, config.embedding_size)
        self.norm = nn.LayerNorm(config.embedding_size)

    def forward(
        self, embeddings: Tensor, memory: Tensor, memory_mask: Tensor, cache: DecoderCache
    ) -> tuple[Tensor, Tensor]:
        """The states (B, T, E) that the softmax reads, and the attention weights (B, T, S). Updates `cache`."""
        if not cache.states:
            self._initialize_cache(cache, memory, memory_mask)
        state, *upper_states, context = cache.states
        context = context.transpose(0, 1)  # (B, 1, M)

        embeddings, step_outputs = self._apply_dropout(embeddings), []
        for inputs in embeddings.split(1, dim=1) if self.config.input_feeding else [embeddings]:
            inputs = torch.cat([inputs, context], dim=-1) if self.config.input_feeding else inputs
            hidden_states, state = run_layer(self.layers[0], inputs, state)
            context, weights = self.attention(hidden_states, cache.keys, memory, memory_mask)
            step_outputs.append((hidden_states, context, weights))
        hidden_states, context, weights = (torch.cat(steps, dim=1) for steps in zip(*step_outputs, strict=True))

        final_states = [state]
        for layer, state in zip(self.layers[1:], upper_states, strict=True):
            inputs = self._apply_dropout(torch.cat([hidden_states, context], dim=-1))
            hidden_states, state = run_layer(layer, inputs, state)
            final_states.append(state)
        cache.states, cache.length = [*final_states, context[None, :, -1]], cache.length + embeddings.shape[1]
        output = self.readout(self._apply_dropout(torch.cat([hidden_states, context], dim=-1)))
        return dropout(self.norm(output), self.config.dropout / 3, self.training), weights

    def _initialize_cache(self, cache: DecoderCache, memory: Tensor, memory_mask: Tensor) -> None:
        """Every layer's initial state is a projection of the mean of the encoder's states."""
        weights = memory_mask / memory_mask.sum(dim=1, keepdim=True).clamp(min=1)
        mean = (weights[:, None].to(memory.dtype) @ memory).transpose(0, 1)  # (1, B, M)
        state = self.bridge(mean).tanh().expand(2 if self.config.cell == "lstm" else 1, -1, -1)
        cache.states = [*[state] * len(self.layers), torch.zeros_like(mean)]
        cache.keys = self.attention.key_proj(memory)

    def _apply_dropout(self, hidden_states: Tensor) -> Tensor:
        return dropout(hidden_states, self.config.dropout, self.training)


class DecoderOutput(NamedTuple):
    embeddings: Tensor  # (B, T, E)
    hidden_states: Tensor  # (B, T, E)
    attention_weights: Tensor  # (B, T, S)
    logits: Tensor | None
    summed_loss: Tensor | None


class AttentionDecoderModel(RecurrentCacheMixin, RemoteCodePreTrainedModel, PrepackedGenerationMixin):
    """An encoder under the attention decoder: the loss, the cache and generation.

    A subclass sets `main_input_name` to "input_ids" or "pixel_values", and passes its encoder to `__init__`.
    That is a module with the same `main_input_name`, which takes that input, `attention_mask` and `**kwargs`,
    and returns a `BaseModelOutput` of states (B, S, M).
    """

    config: DecoderConfig
    _input_embed_layer = "embedding"
    _tied_weights_keys = {"lm_head.weight": "embedding.weight"}
    _no_split_modules = ["AttentionDecoder"]
    has_seen_end_token = False  # in the labels from `Trainer`

    def __init__(
        self, config: DecoderConfig, encoder: nn.Module, memory_size: int, pointer: nn.Module | None = None
    ) -> None:
        super().__init__(config)
        self.encoder = encoder
        if self.main_input_name != "input_ids":  # a text encoder shares its embeddings
            self.embedding = ScaledEmbedding(config.vocab_size, config.embedding_size)
        self.decoder = AttentionDecoder(config, memory_size)
        self.lm_head = Linear(config.embedding_size, config.vocab_size)
        if pointer is not None:
            self.pointer = pointer
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            init.normal_(module.weight, std=0.5 * module.embedding_dim**-0.5)
        elif isinstance(module, nn.RNNBase):
            for parameter in module.parameters():
                init.uniform_(parameter, -(module.hidden_size**-0.5), module.hidden_size**-0.5)
        elif isinstance(module, nn.Linear):
            init.normal_(module.weight, std=module.in_features**-0.5)
            if module.bias is not None:
                init.zeros_(module.bias)
        else:
            super()._init_weights(module)

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        """The start token, then each label but the last."""
        start_id = self.config.decoder_start_token_id
        if start_id is None:
            raise ValueError("config.decoder_start_token_id is None. Set it, or pass decoder_input_ids.")
        shifted_labels = F.pad(labels[:, :-1], (1, 0), value=start_id)
        return shifted_labels.masked_fill(shifted_labels == IGNORE_INDEX, start_id)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,  # (B, S)
        attention_mask: Tensor | None = None,  # (B, S), over the encoder's states
        decoder_input_ids: Tensor | None = None,  # (B, T)
        labels: Tensor | None = None,  # (B, T)
        pixel_values: Tensor | None = None,
        encoder_outputs: BaseModelOutput | tuple[Tensor, ...] | None = None,
        decoder_attention_mask: Tensor | None = None,
        cache: DecoderCache | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_logits: bool = True,  # with labels, False selects the faster fused loss
        **kwargs: Any,
    ) -> Seq2SeqLMOutput:
        """The loss is the mean over `labels`, which end with the end token, and then -100 or the pad token."""
        validate_packing(attention_mask, kwargs.get("position_ids"), kwargs)
        self._validate_targets(decoder_input_ids, decoder_attention_mask, labels, kwargs)
        if is_trainer_batch(kwargs):
            validate_token_ids(self, input_ids, decoder_input_ids, labels)
        is_padding = None
        if labels is not None:
            labels, is_padding = self._prepare_labels(labels, kwargs)
        if decoder_input_ids is None and labels is not None:
            decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels)
        decoder_input_ids = validate_model_inputs(decoder_input_ids, None)
        if encoder_outputs is None:
            source = {self.main_input_name: input_ids if pixel_values is None else pixel_values}
            source |= {"attention_mask": attention_mask, "inputs_embeds": kwargs.get("inputs_embeds")}
            encoder_outputs = self.encoder(**source)
        memory = encoder_outputs[0]  # (B, S, M)
        memory_mask = torch.ones_like(memory[..., 0]) if attention_mask is None else attention_mask

        cache = resolve_cache(cache, kwargs)
        if cache is None and should_use_cache(self, use_cache) and (labels is None or use_cache):
            cache = DecoderCache()
        embeddings, hidden_states, weights, logits, loss = self._run_decoder(
            decoder_input_ids, encoder_outputs, memory_mask.bool(), cache, labels, labels is None or return_logits
        )
        if labels is not None and loss is not None:
            token_count = kwargs.get("num_items_in_batch")
            loss = loss / ((labels != IGNORE_INDEX).sum().clamp(min=1) if token_count is None else token_count)
        if logits is not None and is_padding is not None and not self.training:
            # For metrics that decode the argmax at every position: as in `generate`, padding follows the end token.
            logits = logits.clone()
            logits[..., self.config.pad_token_id].masked_fill_(is_padding, -SUPPRESSED_TOKEN_BIAS)
        output_attentions = resolve_config_flag(self.config, "output_attentions", output_attentions)
        output_hidden_states = resolve_config_flag(self.config, "output_hidden_states", output_hidden_states)
        # Trainer would add the encoder's states to its predictions.
        return_memory = output_hidden_states or (labels is None and not is_loss_computed_externally(labels, kwargs))
        return Seq2SeqLMOutput(
            loss=loss,
            logits=logits,
            cache=cache,  # type: ignore[arg-type]
            cross_attentions=(weights[:, None],) if output_attentions else None,
            decoder_hidden_states=(embeddings, hidden_states) if output_hidden_states else None,
            encoder_last_hidden_state=memory if return_memory else None,
        )

    def _run_decoder(
        self,
        decoder_input_ids: Tensor,
        encoder_outputs: Any,
        memory_mask: Tensor,
        cache: DecoderCache | None,
        labels: Tensor | None,
        return_logits: bool,
    ) -> DecoderOutput:
        embeddings = self.get_input_embeddings()(decoder_input_ids)
        cache = DecoderCache() if cache is None else cache
        hidden_states, weights = self.decoder(embeddings, encoder_outputs[0], memory_mask, cache)
        logits = self.lm_head(hidden_states) if return_logits else None
        loss = None if labels is None else self._compute_summed_loss(hidden_states, logits, labels)
        return DecoderOutput(embeddings, hidden_states, weights, logits, loss)

    def _prepare_labels(self, labels: Tensor, kwargs: dict) -> tuple[Tensor, Tensor | None]:
        """`labels` with -100 for the pad tokens after the end token, and their mask. Updates `num_items_in_batch`."""
        label_count = kwargs.get("num_items_in_batch")
        if isinstance(label_count, int | float) or is_tracing():  # the package's loop pads with -100
            return labels, None
        eos_token_id = self.config.eos_token_id
        is_end = torch.isin(labels, labels.new_tensor([] if eos_token_id is None else eos_token_id))
        is_pad = labels == (IGNORE_INDEX if self.config.pad_token_id is None else self.config.pad_token_id)
        is_labeled = labels != IGNORE_INDEX
        is_trailing = (is_labeled & ~is_pad).flip(1).cumsum(dim=1).flip(1) == 0
        is_padding = is_labeled & is_trailing & (is_end.cumsum(dim=1) > is_end)
        labels = labels.masked_fill(is_padding, IGNORE_INDEX)
        if label_count is not None:
            if not self.has_seen_end_token and not (is_end & shift_left(labels == IGNORE_INDEX, True)).any():
                raise ValueError(
                    f"No row of labels ends with config.eos_token_id={eos_token_id}, so generation would never stop. "
                    f"Append it to each target, or use the tokenizer of the model's checkpoint. {INIT_REMEDY}"
                )
            self.has_seen_end_token = True
            # `Trainer` counted the pad tokens. Other micro-batches are assumed to have the same fraction of them.
            kwargs["num_items_in_batch"] = label_count * (1 - is_padding.sum() / is_labeled.sum().clamp(min=1))
            if self.training:
                self._allow_target_tokens(labels[labels != IGNORE_INDEX])
        return labels, is_padding if is_padding.any() else None

    def _allow_target_tokens(self, target_ids: Tensor) -> None:
        """A gradient step cannot undo the bias of a suppressed token, such as a word of a new target language."""
        is_target = torch.zeros_like(self.lm_head.bias).index_fill(0, target_ids, 1)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.all_reduce(is_target)  # the replicas must stay equal
        self.allow_tokens(is_target > 0)

    @torch.no_grad()
    def allow_tokens(self, token_mask: Tensor) -> None:
        """Give the suppressed tokens in `token_mask` (V,) the mean output bias of the others."""
        bias, is_allowed = self.lm_head.bias, self._get_allowed_token_mask()
        if (token_mask := token_mask & ~is_allowed).any():
            bias[token_mask] = bias[is_allowed].mean()
            self.has_modified_embeddings = True

    def _compute_summed_loss(self, hidden_states: Tensor, logits: Tensor | None, labels: Tensor) -> Tensor:
        """In training mode the labels are smoothed, and the softmax and the smoothing omit suppressed tokens."""
        is_target, candidates, smoothing = labels != IGNORE_INDEX, None, 0.0
        if self.training:
            smoothing = self.config.label_smoothing
            ids = self._get_allowed_token_mask().index_fill(0, labels[is_target], True).nonzero().flatten()
            if len(ids) < len(self.lm_head.bias):
                candidates = Candidates(ids, self.lm_head.bias.new_zeros(len(ids)))
        return compute_summed_loss(self.lm_head, hidden_states, logits, labels, candidates, smoothing)

    def _get_allowed_token_mask(self) -> Tensor:
        """(V,): false for suppressed tokens."""
        return self.lm_head.bias > SUPPRESSED_TOKEN_BIAS / 2

    def _validate_targets(
        self, decoder_input_ids: Tensor | None, decoder_mask: Tensor | None, labels: Tensor | None, kwargs: dict
    ) -> None:
        if is_loss_computed_externally(labels, kwargs):
            remedy = ", and set config.label_smoothing instead"
            if decoder_input_ids is None:
                raise create_external_loss_error("leaves no labels to derive decoder_input_ids from", remedy)
            if not self._get_allowed_token_mask().all():
                raise create_external_loss_error("would give probability to suppressed tokens", remedy)
        if decoder_input_ids is None and labels is None:
            raise ValueError("Pass labels or decoder_input_ids. To decode new text, call `generate`.")
        mask = decoder_mask if labels is None else labels != IGNORE_INDEX
        if mask is not None and not is_tracing() and (mask[:, -1].bool() & ~mask[:, 0].bool()).any():
            raise ValueError('The targets are padded on the left. Pad them with padding_side="right".')
