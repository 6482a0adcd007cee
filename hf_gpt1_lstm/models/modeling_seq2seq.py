"""A bidirectional recurrent encoder under the attention decoder. Both read one table of embeddings.

With `config.copying`, a pointer (pointer.py) also copies spans of the source. The encoder reads a literal as one
embedding, and the decoder skips its inner tokens, so neither depends on the literal's length or pattern.

B: batch, S: source length, T: target length.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from .cache_utils import DecoderCache
from .configuration_seq2seq import AttentionSeq2SeqConfig
from .copy_augmentation import augment_pairs
from .kernels_ops import dropout
from .modeling_decoder import AttentionDecoderModel, DecoderOutput, ScaledEmbedding
from .modeling_utils import IGNORE_INDEX, validate_model_inputs
from .pointer import ESCAPE_PROBABILITY, MIN_PROBABILITY, Mixture, Pointer, Source, match_literals
from .recurrent_layers import build_recurrent_layers, run_layer, run_layer_in_order
from .source_spans import NO_SPAN, SHORT_LITERAL, WORD, label_spans, parse_token_texts

# `Pointer.forward`, from its arguments `generated` and `end_probabilities`.
PointerCall = Callable[[Tensor, Tensor | None], Mixture]


@dataclass
class CopyingEncoderOutput(BaseModelOutput):
    """With the fields of a `Source`, since `generate` passes only the encoder's output to the decoder."""

    source_ids: Tensor | None = None
    span_starts: Tensor | None = None
    span_types: Tensor | None = None


class BidirectionalEncoder(nn.Module):
    """A position's state is `[forward; backward; embedding]`.

    The embedding gives the decoder a direct path to the word that it attends to, which helps with rare words.
    """

    main_input_name = "input_ids"

    def __init__(self, config: AttentionSeq2SeqConfig) -> None:
        super().__init__()
        self.config = config
        size = config.direction_size
        self.output_size = 2 * size + config.embedding_size
        self.embedding = ScaledEmbedding(config.vocab_size, config.embedding_size)
        input_sizes = [config.embedding_size] + [2 * size] * (config.encoder_layers - 1)
        # Each layer has one module for each direction.
        self.layers = nn.ModuleList(build_recurrent_layers(config.cell, [width, width], size) for width in input_sizes)
        if config.copying:
            self.literal_embedding = ScaledEmbedding(1, config.embedding_size)

    def forward(
        self,
        input_ids: Tensor | None = None,  # (B, S)
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutput:
        inputs = validate_model_inputs(input_ids, inputs_embeds)
        embeddings = self.embedding(inputs) if inputs_embeds is None else inputs_embeds
        token_mask = (torch.ones_like(embeddings[..., 0]) if attention_mask is None else attention_mask).bool()
        if not self.config.copying:
            return BaseModelOutput(last_hidden_state=self._run_layers(embeddings, token_mask))

        # Embeddings have no ids to copy, so they get one that no token has.
        ids = torch.full_like(token_mask, self.config.vocab_size, dtype=torch.long) if input_ids is None else input_ids
        ids = ids.masked_fill(~token_mask, -1)
        known_words = "" if self.training else self.config.known_words  # training learns every word
        spans = label_spans(self.config.token_texts, known_words, ids.where(ids < self.config.vocab_size, -1))
        source = Source(ids, *spans)
        literal_embeddings = self.embed_literal(ids) * (source.span_types >= SHORT_LITERAL)[..., None]
        states = self._run_layers(embeddings * ~source.is_literal[..., None] + literal_embeddings, source.is_visible)
        return CopyingEncoderOutput(
            states, source_ids=ids, span_starts=source.span_starts, span_types=source.span_types
        )

    def embed_literal(self, ids: Tensor) -> Tensor:
        """(1, E), on the device of `ids`."""
        return self.literal_embedding(ids.new_zeros(1))

    def _run_layers(self, embeddings: Tensor, token_mask: Tensor) -> Any:
        hidden_states = embeddings
        for directions in self.layers:
            inputs = dropout(hidden_states, self.config.dropout, self.training)
            outputs = [
                run_layer_in_order(partial(run_layer, layer), inputs, None, token_mask, reverse)
                for layer, reverse in zip(directions.children(), (False, True), strict=True)
            ]
            hidden_states = torch.cat(outputs, dim=-1)
        hidden_states = torch.cat([hidden_states, embeddings.to(hidden_states.dtype)], dim=-1)
        return hidden_states * token_mask[..., None]


class AttentionSeq2SeqForConditionalGeneration(AttentionDecoderModel):
    config: AttentionSeq2SeqConfig
    encoder: BidirectionalEncoder
    _tied_weights_keys = {"lm_head.weight": "encoder.embedding.weight"}

    def __init__(self, config: AttentionSeq2SeqConfig) -> None:
        encoder = BidirectionalEncoder(config)
        pointer = Pointer(config.embedding_size, encoder.output_size, config.attention_size) if config.copying else None
        super().__init__(config, encoder, encoder.output_size, pointer)

    def get_input_embeddings(self) -> nn.Module:
        return self.encoder.embedding

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.encoder.add_module("embedding", value)

    def _prepare_labels(self, labels: Tensor, kwargs: dict) -> tuple[Tensor, Tensor | None]:
        # The package's loop, which counts the labels in a number, keeps `known_words` up to date. No other loop does.
        if self.training and self.config.known_words and not isinstance(kwargs.get("num_items_in_batch"), int | float):
            self.config.known_words = ""
        return super()._prepare_labels(labels, kwargs)

    def _run_decoder(
        self,
        decoder_input_ids: Tensor,
        encoder_outputs: Any,
        memory_mask: Tensor,
        cache: DecoderCache | None,
        labels: Tensor | None,
        return_logits: bool,
    ) -> DecoderOutput:
        if not self.config.copying:
            return super()._run_decoder(decoder_input_ids, encoder_outputs, memory_mask, cache, labels, return_logits)
        if not hasattr(encoder_outputs, "source_ids"):
            raise ValueError(
                "encoder_outputs lacks source_ids, which config.copying=True needs. Pass the whole output of "
                "`model.get_encoder()`, or input_ids instead."
            )
        output = self._run_pointer_generator(decoder_input_ids, encoder_outputs, cache, labels, return_logits)
        if not (self.training and labels is not None and self.config.token_texts and self.config.copy_augmentation):
            return output
        vocabulary, fraction = parse_token_texts(self.config.token_texts), self.config.copy_augmentation
        if pairs := augment_pairs(vocabulary, encoder_outputs.source_ids, labels, output.attention_weights, fraction):
            source_ids, labels = pairs
            decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels)
            encoder_outputs = self.encoder(source_ids.clamp(min=0), source_ids >= 0)
            augmented: Any = self._run_pointer_generator(decoder_input_ids, encoder_outputs, None, labels, False)
            return output._replace(summed_loss=output.summed_loss + augmented.summed_loss)
        return output

    def _run_pointer_generator(
        self, input_ids: Tensor, encoded: Any, cache: DecoderCache | None, labels: Tensor | None, return_logits: bool
    ) -> DecoderOutput:
        """The logits are log-probabilities. Without them, `input_ids` must be the shifted `labels`."""
        memory, source = encoded.last_hidden_state, Source(encoded.source_ids, encoded.span_starts, encoded.span_types)
        keeps_cache, cache = cache is not None, DecoderCache() if cache is None else cache
        is_complete, is_skipped = match_literals(source, input_ids, cache)
        embeddings = self.get_input_embeddings()(input_ids)
        embeddings = torch.where(is_complete[..., None], self.encoder.embed_literal(input_ids), embeddings)
        read_tokens = self._read_tokens_in_steps if keeps_cache else self._read_tokens_at_once
        hidden_states, weights = read_tokens(embeddings, is_skipped, memory, source.is_visible, cache)
        point = partial(self.pointer, hidden_states, weights, input_ids, memory, source, cache=cache)

        logits = loss = mixture = None
        if return_logits or not self.training:
            logits, mixture = self._compute_logprobs(hidden_states, is_complete, source, point)
        if labels is not None and self.training:
            loss, mixture = self._compute_training_loss(hidden_states, labels, source, point, mixture)
        elif labels is not None and logits is not None:
            loss = F.nll_loss(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        assert mixture is not None
        weights = weights * (1 - mixture.continued.sum(dim=2, keepdim=True)).clamp(min=0) + mixture.continued
        return DecoderOutput(embeddings, hidden_states, weights, logits if return_logits else None, loss)

    def _read_tokens_at_once(
        self, embeddings: Tensor, is_skipped: Tensor, memory: Tensor, memory_mask: Tensor, cache: DecoderCache
    ) -> tuple[Tensor, ...]:
        """The decoder's states and attention weights. A skipped token repeats those of the token before it."""
        order, ranks = is_skipped.long().argsort(dim=1, stable=True), (~is_skipped).cumsum(dim=1) - 1
        outputs = self.decoder(_select_positions(embeddings, order), memory, memory_mask, cache)
        return tuple(_select_positions(output, ranks) for output in outputs)

    def _read_tokens_in_steps(
        self, embeddings: Tensor, is_skipped: Tensor, memory: Tensor, memory_mask: Tensor, cache: DecoderCache
    ) -> tuple[Tensor, ...]:
        """As `_read_tokens_at_once`, but `cache` can be continued: a skipped token leaves its states unchanged."""
        steps = []
        for inputs, skips in zip(embeddings.split(1, dim=1), is_skipped[..., None].split(1, dim=1), strict=True):
            previous_states, saved = cache.states, cache.pointer_state
            hidden_states, weights = self.decoder(inputs, memory, memory_mask, cache)
            if previous_states:
                states = zip(previous_states, cache.states, strict=True)
                cache.states = [previous.where(skips[:, 0], state) for previous, state in states]
                hidden_states = saved["output"].where(skips, hidden_states)
                weights = saved["weights"].where(skips, weights)
            saved |= {"output": hidden_states, "weights": weights}
            steps.append((hidden_states, weights))
        return tuple(torch.cat(outputs, dim=1) for outputs in zip(*steps, strict=True))

    def _compute_logprobs(
        self, hidden_states: Tensor, follows_literal: Tensor, source: Source, point: PointerCall
    ) -> tuple[Tensor, Mixture]:
        """(B, T, V): the mixture of the generator's distribution and the pointer's."""
        logits = self.lm_head(hidden_states).float()
        if not self.training and follows_literal.any():  # a suffix would change the literal
            suffix_ids = source.ids.new_tensor(parse_token_texts(self.config.token_texts).suffix_ids)
            logits[follows_literal] = logits[follows_literal].index_fill(1, suffix_ids, -torch.inf)
        probabilities = logits.softmax(dim=-1)
        ids = source.ids.where(source.span_types != NO_SPAN, 0)[:, None].expand(-1, hidden_states.shape[1], -1)
        generated, end_id = probabilities.gather(2, ids), self.config.eos_token_id
        end_id = end_id[0] if isinstance(end_id, list) else end_id
        if self.training or not self.config.keeps_literals or end_id is None:
            mixture = point(generated, None)
            probabilities = probabilities * mixture.gate[..., None]
        else:
            # For a source without words, the generator gives only the end token.
            has_words = ((source.span_types == WORD).any(dim=1) | ~source.is_literal.any(dim=1))[:, None]
            end_probabilities = probabilities[..., end_id].where(has_words, 1)
            mixture = point(generated * has_words[..., None], end_probabilities)
            probabilities = probabilities * (mixture.gate * has_words)[..., None]
            end_weights = torch.where(mixture.lacks_literal, ESCAPE_PROBABILITY, 1.0) * mixture.gate
            probabilities[..., end_id] = end_weights * end_probabilities
        return probabilities.scatter_add_(2, ids, mixture.copy_probabilities).add_(MIN_PROBABILITY).log_(), mixture

    def _compute_training_loss(
        self, hidden_states: Tensor, labels: Tensor, source: Source, point: PointerCall, mixture: Mixture | None
    ) -> tuple[Tensor, Mixture]:
        """Label smoothing applies to the generator. A label that is not in the source needs only the fused loss."""
        matches, smoothing = source.match_tokens(labels), self.config.label_smoothing
        is_in_source = matches.any(dim=2)
        generated_labels = labels.masked_fill(is_in_source, IGNORE_INDEX)
        states = hidden_states[is_in_source]
        padded_states = F.pad(states, (0, 0, 0, -len(states) % 32))  # oneDNN compiles a kernel for each shape
        logprobs = self.lm_head(padded_states)[: len(states)].float().log_softmax(dim=-1)
        generated = torch.ones_like(labels, dtype=torch.float)
        generated[is_in_source] = logprobs.gather(1, labels[is_in_source][:, None])[:, 0].exp()
        mixture = mixture or point(generated[..., None], None)  # it reads `generated` only at the labels' positions
        likelihoods = mixture.gate * generated + (mixture.copy_probabilities * matches).sum(dim=2) + MIN_PROBABILITY
        is_allowed = self._get_allowed_token_mask()
        loss = self._compute_summed_loss(hidden_states, None, generated_labels)
        loss = loss - smoothing * logprobs.sum(dim=0)[is_allowed].mean()
        return loss - (1 - smoothing) * likelihoods[labels != IGNORE_INDEX].log().sum(), mixture


def _select_positions(values: Tensor, indices: Tensor) -> Tensor:
    """`values[b, indices[b, t]]`. The gradient of `index_select` is much faster than that of indexing."""
    flat_indices = indices + values.shape[1] * torch.arange(len(values), device=values.device)[:, None]
    return values.flatten(0, 1).index_select(0, flat_indices.flatten()).view_as(values)
