"""Resizing and initializing the embeddings and the output bias of new token ids."""

import torch
from torch import Tensor
from transformers import PreTrainedModel, TokenizersBackend

from hf_gpt1_lstm.loading.pretrained import get_max_input_length, suppress_transformers_logs
from hf_gpt1_lstm.models.modeling_heads import TokenClassificationHead
from hf_gpt1_lstm.models.task_tokens import SUPPRESSED_TOKEN_BIAS, prepare_for_task, resize_embeddings
from hf_gpt1_lstm.tokenization.encoding import separate_padding
from hf_gpt1_lstm.tokenization.templates import normalize_whitespace, prepare_for_tagging


def grow_embeddings(model: PreTrainedModel, tokenizer: TokenizersBackend) -> None:
    """Give the embeddings, the output matrix and its bias a row for each id that `tokenizer` has gained."""
    with suppress_transformers_logs():
        resize_embeddings(model, len(tokenizer), tokenizer.pad_token_id)


@torch.no_grad()
def initialize_output_bias(
    bias: Tensor, counts: Tensor, index: slice | Tensor, smoothing: int = 0, offset: float = 0.0
) -> None:
    """Set `bias[index]` to the unigram log-probabilities plus `offset`, which saves the updates that would learn them.

    `smoothing` is added to each of `counts`. A token whose count is then 0, or that `counts` lacks, is suppressed.
    """
    counts = torch.nn.functional.pad(counts + smoothing, (0, len(bias) - len(counts)))
    logprobs = (counts / counts.sum()).log() + offset
    bias[index] = logprobs.masked_fill(counts == 0, SUPPRESSED_TOKEN_BIAS).to(bias.dtype)[index]


def add_pad_token(model: PreTrainedModel, tokenizer: TokenizersBackend) -> None:
    """Give a language model that pads with `<unk>` a pad token of its own. Both are changed in place."""
    separate_padding(tokenizer)
    grow_embeddings(model, tokenizer)
    model.config.pad_token_id = tokenizer.pad_token_id
    if model.can_generate():
        model.generation_config.pad_token_id = tokenizer.pad_token_id


def add_task_tokens(model: PreTrainedModel, tokenizer: TokenizersBackend) -> None:
    """Make a pretrained model and its tokenizer ready for fine-tuning. Both are changed in place.

    The tokenizer then lays texts out as `start text extract` or `start a delimiter b extract`, and the
    model has an embedding for each of the three tokens.
    """
    with suppress_transformers_logs():
        prepare_for_task(model, tokenizer)
    if getattr(model.config, "task_format", None) == "summarization":
        normalize_whitespace(tokenizer)
    if isinstance(model, TokenClassificationHead):
        prepare_for_tagging(tokenizer)
    tokenizer.model_max_length = get_max_input_length(model, tokenizer)
