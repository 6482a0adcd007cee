"""Recurrent language models: an embedding, stacked recurrent layers and a softmax.

    rnn    h' = tanh(W x + U h + b)
    gru    r, z = σ(W x + U h + b)     n = tanh(Wn x + bn + r ⊙ (Un h + cn))     h' = (1 - z) ⊙ n + z ⊙ h
    lstm   i, f, o = σ(W x + U h + b)  g = tanh(Wg x + Ug h + bg)     c' = f ⊙ c + i ⊙ g     h' = o ⊙ tanh(c')

B: batch, L: length. The heads are in modeling_heads.py, and their losses in losses.py. With `config.bidirectional`,
the encoder of word_encoder.py replaces the language model under a task head.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import can_return_tuple

from .batch_layout import BatchLayout, create_batch_layout
from .bidirectional_heads import BidirectionalHeadMixin
from .cache_utils import RecurrentCache, RecurrentCacheMixin, resolve_cache, should_use_cache
from .configuration_lstm import LSTMConfig
from .configuration_utils import resolve_config_flag
from .kernels_linear import Linear
from .kernels_ops import dropout, sample_dropout_mask
from .linear_terms import LinearTerm
from .modeling_heads import CausalLMHead, MultipleChoiceHead, SequenceClassificationHead, TokenClassificationHead
from .modeling_utils import RemoteCodePreTrainedModel, validate_model_inputs
from .ngrams import NgramExtractor, resize_spellings
from .recurrent_layers import apply_weight_dropout, build_recurrent_layers
from .word_encoder import EncoderOutput, WordEncoder


class LSTMPreTrainedModel(RemoteCodePreTrainedModel):
    config: LSTMConfig
    base_model_prefix = "rnn"
    _no_split_modules = ["LSTMModel"]

    def build_backbone(self) -> nn.Module:
        return LSTMModel(self.config)

    def build_lm_head(self) -> nn.Linear | None:
        if self.config.bidirectional and isinstance(self, CausalLMHead):
            raise ValueError("A model with bidirectional=True reads the next word, so it cannot be a language model.")
        return None if self.config.bidirectional else Linear(self.config.output_size, self.config.vocab_size)

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if not self.config.bidirectional:
            return super().resize_token_embeddings(new_num_tokens, *args, **kwargs)
        self.config.vocab_size = new_num_tokens or self.config.vocab_size
        resize_spellings(self)
        return self.get_input_embeddings()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            init.uniform_(module.weight, -self.config.initializer_range, self.config.initializer_range)
        elif isinstance(module, nn.RNNBase):
            for parameter in module.parameters():
                init.uniform_(parameter, -(module.hidden_size**-0.5), module.hidden_size**-0.5)
        elif isinstance(module, nn.Linear):
            init.uniform_(module.weight, -(module.in_features**-0.5), module.in_features**-0.5)
            if module.bias is not None:
                init.zeros_(module.bias)
        elif isinstance(module, LinearTerm | NgramExtractor):
            module.reset_buffers()


class LSTMModel(LSTMPreTrainedModel):
    """Zaremba et al. (2014), with the dropouts of Merity et al. (2018)."""

    _input_embed_layer = "embedding"
    # `activation_checkpointing_enable` sets both.
    gradient_checkpointing = False
    _gradient_checkpointing_func: Callable

    def __init__(self, config: LSTMConfig) -> None:
        super().__init__(config)
        if config.bidirectional:
            self.encoder = WordEncoder(config)
        else:
            self._build_layers(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.encoder.embedding if self.config.bidirectional else super().get_input_embeddings()

    def _build_layers(self, config: LSTMConfig) -> None:
        self.embedding = nn.Embedding(config.vocab_size, config.embedding_size)
        input_sizes = [config.embedding_size] + [config.hidden_size] * (config.num_hidden_layers - 1)
        self.layers = build_recurrent_layers(config.cell, input_sizes, config.hidden_size)
        self.projection = None
        if config.output_size != config.hidden_size:
            self.projection = Linear(config.hidden_size, config.output_size, bias=False)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,  # (B, L)
        attention_mask: Tensor | None = None,  # (B, cached + L)
        position_ids: Tensor | None = None,  # (B, L), read only to find the sequences of a packed row
        inputs_embeds: Tensor | None = None,
        cache: RecurrentCache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        layout: BatchLayout | None = None,  # passed by a head, which also needs it
        dropout_scale: float = 1.0,  # multiplies every dropout probability
        **kwargs: Any,
    ) -> BaseModelOutputWithPast | EncoderOutput:
        inputs, cache = validate_model_inputs(input_ids, inputs_embeds), resolve_cache(cache, kwargs)
        output_hidden_states = resolve_config_flag(self.config, "output_hidden_states", output_hidden_states)
        if self.config.bidirectional:
            return self.encoder(input_ids, attention_mask, output_hidden_states, kwargs.get("pools_words", False))
        if cache is None and should_use_cache(self, use_cache):
            cache = RecurrentCache()
        layout = layout or create_batch_layout(
            self.config, inputs, attention_mask, position_ids, cache, output_hidden_states=output_hidden_states
        )
        dropout_scale = dropout_scale if self.training else 0.0

        embeddings = self._embed_tokens(inputs, dropout_scale) if inputs_embeds is None else inputs_embeds
        state_count = 2 if self.config.cell == "lstm" else 1  # h and c, or only h
        zero_state = embeddings.new_zeros(state_count, inputs.shape[0], self.config.hidden_size)
        initial_states = cache.states if cache is not None and cache.states else [zero_state] * len(self.layers)
        all_hidden_states, final_states = [layout.pack_tokens(embeddings)], []
        for layer, state in zip(self.layers, initial_states, strict=True):
            arguments = layer, all_hidden_states[-1], state, layout, dropout_scale, cache is not None
            if self.gradient_checkpointing and self.training:
                hidden_states, state = self._gradient_checkpointing_func(self._run_layer, *arguments)
            else:
                hidden_states, state = self._run_layer(*arguments)
            all_hidden_states.append(hidden_states)
            final_states.append(state)
        hidden_states = self._apply_dropout(hidden_states, layout, dropout_scale)
        if self.projection is not None:
            hidden_states = self.projection(hidden_states)

        if cache is not None:
            cache.states, cache.length = final_states, cache.length + inputs.shape[1]
        return BaseModelOutputWithPast(
            last_hidden_state=layout.unpack_tokens(hidden_states),
            cache=cache,
            hidden_states=tuple(map(layout.unpack_tokens, all_hidden_states)) if output_hidden_states else None,
        )

    def _embed_tokens(self, input_ids: Tensor, dropout_scale: float) -> Tensor:
        """Embedding dropout removes every occurrence of a token from the batch."""
        embeddings, p = self.embedding(input_ids), dropout_scale * self.config.embedding_dropout
        if not p:
            return embeddings
        return embeddings * sample_dropout_mask((self.config.vocab_size, 1), p, embeddings)[input_ids]

    def _run_layer(
        self, layer: nn.Module, inputs: Tensor, state: Tensor, layout: BatchLayout, scale: float, use_cache: bool
    ) -> tuple[Tensor, Tensor]:
        layer_function = apply_weight_dropout(layer, scale * self.config.weight_dropout)
        inputs = self._apply_dropout(inputs, layout, scale)
        return layout.run_recurrent_layer(layer_function, inputs, state, needs_final_state=use_cache)

    def _apply_dropout(self, hidden_states: Tensor, layout: BatchLayout, dropout_scale: float) -> Tensor:
        """Locked dropout uses one mask for all time steps of a row."""
        p = dropout_scale * self.config.dropout
        if not (p and self.config.locked_dropout):
            return dropout(hidden_states, p, self.training)
        batch_size, length = layout.node_ids.shape
        mask = sample_dropout_mask((batch_size, 1, hidden_states.shape[-1]), p, hidden_states)
        return hidden_states * layout.pack_tokens(mask.expand(-1, length, -1))


class LSTMForCausalLM(RecurrentCacheMixin, LSTMPreTrainedModel, CausalLMHead):
    """`P = softmax(h·Weᵀ + b)`."""


class LSTMForSequenceClassification(LSTMPreTrainedModel, BidirectionalHeadMixin, SequenceClassificationHead):
    """Classification, entailment and similarity."""


class LSTMForMultipleChoice(LSTMPreTrainedModel, BidirectionalHeadMixin, MultipleChoiceHead):
    """One score for each option."""


class LSTMForTokenClassification(LSTMPreTrainedModel, BidirectionalHeadMixin, TokenClassificationHead):
    """A tag for each token."""
