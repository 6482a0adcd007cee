"""A model's activations for one text. T: tokens, W: words, H: hidden size."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, TokenizersBackend

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.inference.gates import compute_gates
from hf_gpt1_lstm.inference.scoring import get_start_token_id, get_unknown_token_id, validate_text
from hf_gpt1_lstm.models.modeling_lstm import LSTMModel
from hf_gpt1_lstm.models.word_encoder import WordEncoder
from hf_gpt1_lstm.plots import activations
from hf_gpt1_lstm.tokenization.words import group_tokens
from hf_gpt1_lstm.utils.files import write_atomically
from hf_gpt1_lstm.utils.global_state import GLOBAL_STATE_LOCK, use_eval_mode
from hf_gpt1_lstm.utils.messages import format_argument, format_count, suggest_name

if TYPE_CHECKING:
    from pandas import DataFrame

Pooling = Literal["mean", "first", "last"]
type Gates = list[dict[str, Tensor]]  # by layer

START_LABEL = "<s>"


@dataclass(frozen=True, eq=False)
class Inspection:
    """The arrays are fp32. Layers count from 1, and layer 0 is the embeddings."""

    text: str
    tokens: list[str]  # parts of `text`, or the name of a special or unknown token
    token_ids: list[int]
    words: list[str]  # as in `score`
    word_indices: list[int]  # each token's index in `words`, or -1 for a special token
    hidden_states: list[np.ndarray]  # (T, H) for layer 0, whose H may differ, and for each later layer
    word_hidden_states: list[np.ndarray]  # the same, (W, H)
    gates: dict[str, np.ndarray]  # (layers, T, H) by name, with an LSTM's "cell_state"; empty for other models
    attentions: np.ndarray | None  # (layers, heads, T queries, T keys)

    def get_arrays(self) -> dict[str, dict[int, np.ndarray]]:
        """Every array, by name and layer."""
        states = {"hidden_states": self.hidden_states, "word_hidden_states": self.word_hidden_states}
        others = self.gates if self.attentions is None else self.gates | {"attentions": self.attentions}
        arrays = {name: dict(enumerate(layers)) for name, layers in states.items()}
        return arrays | {name: dict(enumerate(layers, 1)) for name, layers in others.items()}

    def to_dict(self) -> dict[str, Any]:
        """The fields, with nested lists for arrays."""
        arrays = {name: [array.tolist() for array in layers.values()] for name, layers in self.get_arrays().items()}
        gates = {name: arrays.pop(name) for name in self.gates}
        return vars(self) | arrays | {"gates": gates}

    def to_pandas(self, name: str = "hidden_states") -> DataFrame:
        """An array of `get_arrays`: a row for each layer, head and token or word, and a column for each unit or key."""
        import pandas as pd

        if name not in (arrays := self.get_arrays()):
            raise InputError(f"This model has no array {name!r}. {suggest_name(name, arrays)}")
        unit, labels = ("word", self.words) if name == "word_hidden_states" else ("token", self.tokens)
        frames, prefix = [], "key" if name == "attentions" else "unit"
        for layer, array in arrays[name].items():
            for head, matrix in enumerate(array, 1) if array.ndim == 3 else [(None, array)]:
                keys = {"layer": layer} | ({"head": head} if head else {})
                index = pd.DataFrame(keys | {"position": range(len(labels)), unit: labels})
                frames.append(index.join(pd.DataFrame(matrix).add_prefix(f"{prefix}_")))
        return pd.concat(frames, ignore_index=True)

    def save_arrays(self, path: str | os.PathLike) -> None:
        """Write an .npz file that needs no pickle: the labels, and an array NAME_LAYER for each name and layer."""
        arrays: dict[str, Any] = {name: vars(self)[name] for name in ("tokens", "token_ids", "words", "word_indices")}
        for name, layers in self.get_arrays().items():
            arrays |= {f"{name}_{layer}": array for layer, array in layers.items()}
        try:
            with (
                write_atomically(Path(path).expanduser().resolve()) as temporary_path,
                temporary_path.open("wb") as file,
            ):
                np.savez(file, **arrays)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error

    def plot(self, layer: int | None = None, tokens: slice | None = None) -> activations.InlinePlots:
        """The plots of `layer`, by default the last, for a notebook. `tokens` selects a range of positions."""
        return activations.render_plots(self, len(self.hidden_states) - 1 if layer is None else layer, tokens)

    def _repr_html_(self) -> str:
        return self.plot()._repr_html_()

    def __repr__(self) -> str:
        counts = f"{format_count(len(self.tokens), 'tokens')}, {format_count(len(self.hidden_states) - 1, 'layers')}"
        return f"<Inspection of {counts}: {', '.join(self.get_arrays())}>"


def compute_inspection(
    model: PreTrainedModel, tokenizer: TokenizersBackend, text: str, is_language_model: bool, pooling: Pooling
) -> Inspection:
    """A language model reads a start token first, as in `score`. Any other model reads its task's template."""
    if pooling not in get_args(Pooling):
        raise InputError(f"pooling is {pooling!r}, but must be 'mean', 'first' or 'last'.")
    _require_inspectable(model)
    backbone: Any = model.base_model
    is_bidirectional = isinstance(model.base_model, LSTMModel) and model.config.bidirectional
    # The bidirectional encoder reads words, and has no states for special tokens.
    ids, bounds = _encode_text(tokenizer, text, add_template=not (is_language_model or is_bidirectional))
    if is_language_model:
        ids, bounds = [get_start_token_id(tokenizer), *ids], [None, *bounds]
    if len(ids) > (max_positions := getattr(model.config, "max_position_embeddings", None) or len(ids)):
        raise InputError(
            f"The text has {len(ids):,} tokens with its special tokens, but the model has {max_positions:,} "
            "positions. Shorten the text."
        )

    input_ids = torch.tensor([ids], device=model.device)
    attentions: list[Tensor] = []
    with use_eval_mode(model), torch.no_grad():
        if is_bidirectional:
            states, gates = _run_word_encoder(backbone.encoder, input_ids)
        else:
            states, gates, attentions = _run_backbone(backbone, input_ids)
    hidden_states = list(map(_to_array, states))
    words, groups = _find_words(text, bounds)
    word_indices = {position: index for index, group in enumerate(groups) for position in group}
    pooled_groups = [{"mean": group, "first": group[:1], "last": group[-1:]}[pooling] for group in groups]
    return Inspection(
        text=text,
        tokens=_label_tokens(tokenizer, text, ids, bounds),
        token_ids=ids,
        words=words,
        word_indices=[word_indices.get(position, -1) for position in range(len(ids))],
        hidden_states=hidden_states,
        word_hidden_states=[np.stack([array[g].mean(axis=0) for g in pooled_groups]) for array in hidden_states],
        gates={name: _to_array(torch.stack([layer[name] for layer in gates])) for name in (gates[0] if gates else ())},
        attentions=_to_array(torch.stack(attentions)) if attentions else None,
    )


def _require_inspectable(model: PreTrainedModel) -> None:
    if model.config.is_encoder_decoder:
        raise InputError(
            f"{type(model).__name__} is an encoder-decoder, which cannot be inspected. To see its attention, use "
            f"`predict` with {format_argument('alignment', True)} or {format_argument('plots')}."
        )
    if getattr(model.config, "matches_pairs", False):
        raise InputError("A model with matches_pairs=True reads a pair of texts, so it cannot be inspected on one.")
    if getattr(model, "peft_config", None):
        raise InputError("A model with a PEFT adapter cannot be inspected. Pass its directory, or merge the adapter.")


def _encode_text(
    tokenizer: TokenizersBackend, text: str, add_template: bool
) -> tuple[list[int], list[tuple[int, int] | None]]:
    """The ids, and each token's bounds in `text`, or None for a token of the template."""
    options = {"return_offsets_mapping": True, "return_special_tokens_mask": True, "verbose": False}
    encoding = tokenizer(validate_text(text), add_special_tokens=add_template, **options)
    if not text.strip() or all(encoding["special_tokens_mask"]):
        raise InputError(f"The text {text!r:.60} has no tokens. Pass at least one word.")
    pairs = zip(encoding["offset_mapping"], encoding["special_tokens_mask"], strict=True)
    return encoding["input_ids"], [None if is_special else bounds for bounds, is_special in pairs]


def _label_tokens(
    tokenizer: TokenizersBackend, text: str, ids: list[int], bounds: list[tuple[int, int] | None]
) -> list[str]:
    labels, unknown_id = [], get_unknown_token_id(tokenizer)
    for token_id, span in zip(ids, bounds, strict=True):
        if span is not None and token_id != unknown_id:
            labels.append(text[slice(*span)])
        else:  # a language model's start token may be a line break
            labels.append(START_LABEL if span is None and not labels else str(tokenizer.decode([token_id])).strip())
    return labels


def _find_words(text: str, bounds: list[tuple[int, int] | None]) -> tuple[list[str], list[list[int]]]:
    """Each word, and the positions of its tokens."""
    spans = [span for span in bounds if span is not None]
    positions = [position for position, span in enumerate(bounds) if span is not None]
    groups = group_tokens(text, spans)
    words = [text[spans[group[0]][0] : spans[group[-1]][1]].strip() for group in groups]
    return words, [[positions[index] for index in group] for group in groups]


def _run_backbone(backbone: Any, input_ids: Tensor) -> tuple[list[Tensor], Gates, list[Tensor]]:
    """The hidden states, the gates and the attention weights of each layer."""
    if isinstance(backbone, LSTMModel):
        states = [state[0] for state in backbone(input_ids, output_hidden_states=True, return_dict=True).hidden_states]
        return states, list(map(compute_gates, backbone.layers, states[:-1], states[1:], strict=True)), []
    with _use_eager_attention(backbone):
        output = backbone(input_ids=input_ids, output_hidden_states=True, output_attentions=True, return_dict=True)
    length, states = input_ids.shape[1], output.get("hidden_states")
    if not states or any(state.shape[:-1] != (1, length) for state in states):
        raise InputError(
            f"{type(backbone).__name__} returns no hidden state for each token, so it cannot be inspected."
        )
    # A state space model has no attention, and RWKV returns other values under that name.
    attentions = [w[0] for w in output.get("attentions") or () if w is not None and w.shape[2:] == (length, length)]
    return [state[0] for state in states], [], attentions


def _run_word_encoder(encoder: WordEncoder, input_ids: Tensor) -> tuple[list[Tensor], Gates]:
    """Each token has the values of its word: the forward direction's units, then the backward direction's."""
    words = encoder.embed_words(input_ids, torch.ones_like(input_ids, dtype=torch.bool))
    states, gates = [words.embeddings[0]], []
    indices = words.ngrams.token_word_indices[0].clamp(max=len(states[0]) - 1)  # a trailing space has no word
    for forward_layer, backward_layer in zip(encoder.forward_layers, encoder.backward_layers, strict=True):
        inputs, reversed_inputs = states[-1], states[-1].flip(0)
        outputs, reversed_outputs = forward_layer(inputs)[0], backward_layer(reversed_inputs)[0]
        forward = compute_gates(forward_layer, inputs, outputs)
        backward = compute_gates(backward_layer, reversed_inputs, reversed_outputs)
        states.append(torch.cat([outputs, reversed_outputs.flip(0)], dim=1))
        gates.append({name: torch.cat([forward[name], backward[name].flip(0)], dim=1)[indices] for name in forward})
    return [state[indices] for state in states], gates


@contextmanager
def _use_eager_attention(model: PreTrainedModel) -> Iterator[None]:
    """transformers' fused attention functions return no weights."""
    with GLOBAL_STATE_LOCK:
        implementation = model.config._attn_implementation
        model.set_attn_implementation("eager")
        try:
            yield
        finally:
            model.set_attn_implementation(implementation)


def _to_array(tensor: Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy()
