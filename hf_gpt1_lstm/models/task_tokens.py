"""The tokens that frame a task's input, and their embeddings: Radford et al. (2018), section 3.3.

This is remote code, so that a saved language model can be prepared for a task without the package.
"""

from typing import Any

import torch
from tokenizers import processors
from transformers import TokenizersBackend

START = "<|start|>"
DELIMITER = "<|delimiter|>"
EXTRACT = "<|extract|>"
CONTROL_TOKENS = (START, DELIMITER, EXTRACT)

# The output bias of a token that the model never generates, such as a word that occurs only in the source language.
SUPPRESSED_TOKEN_BIAS = -100.0
TOKENIZER_ATTRIBUTE = "_saved_tokenizer"  # of a model whose tokenizer is known


def add_task_template(tokenizer: TokenizersBackend, single_is_prompt: bool = False) -> None:
    """Make the tokenizer give `start A extract` and `start A delimiter B extract`, padded on the right.

    With `single_is_prompt`, one text becomes `start A delimiter`, for a model to continue.
    The first call adds three tokens, so the model's embeddings must then grow to `len(tokenizer)`.
    """
    tokenizer.add_special_tokens({"extra_special_tokens": list(CONTROL_TOKENS)}, replace_extra_special_tokens=False)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.unk_token or tokenizer.eos_token
    if single_is_prompt:  # Trainer makes a model stop at its tokenizer's end token, so that cannot be the line end
        tokenizer.eos_token = EXTRACT
    # Only what is in init_kwargs is saved.
    for name, value in {"split_special_tokens": True, "padding_side": "right"}.items():
        setattr(tokenizer, name, value)
        tokenizer.init_kwargs[name] = value
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=[START, "$A", DELIMITER if single_is_prompt else EXTRACT],
        pair=[START, "$A", DELIMITER, "$B", EXTRACT],
        special_tokens=[(token, tokenizer.convert_tokens_to_ids(token)) for token in CONTROL_TOKENS],
    )


@torch.no_grad()
def resize_embeddings(model: Any, vocab_size: int, pad_token_id: int | None) -> None:
    """Append rows up to `vocab_size`. Existing rows are kept."""
    old_size = model.config.vocab_size
    if vocab_size <= old_size:
        return
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    if (lm_head := model.get_output_embeddings()) is None:
        return
    weight, bias = lm_head.weight, lm_head.bias
    if bias is not None:
        trained = bias[:old_size]  # log-frequencies, far below 0
        bias[old_size:] = trained[trained > SUPPRESSED_TOKEN_BIAS / 2].mean()
    if pad_token_id is not None and pad_token_id >= old_size:
        weight[pad_token_id] = weight[:old_size].mean(dim=0)  # the mean logit gives it a negligible probability
        if bias is not None:
            bias[pad_token_id] = SUPPRESSED_TOKEN_BIAS


def prepare_for_task(model: Any, tokenizer: TokenizersBackend) -> None:
    """Add the control tokens to `tokenizer` and to `model`, which may be an upstream class."""
    config = model.config
    is_summarizer = getattr(config, "task_format", None) == "summarization"
    add_task_template(tokenizer, single_is_prompt=is_summarizer)
    resize_embeddings(model, len(tokenizer), tokenizer.pad_token_id)
    if position_count := getattr(config, "n_positions", None):
        tokenizer.model_max_length = min(tokenizer.model_max_length, position_count)
    config.control_token_ids = tokenizer.convert_tokens_to_ids(list(CONTROL_TOKENS))
    _, config.delimiter_token_id, extract_id = config.control_token_ids
    config.pad_token_id = tokenizer.pad_token_id
    if is_summarizer and model.can_generate():
        model.generation_config.update(eos_token_id=extract_id, pad_token_id=tokenizer.pad_token_id)
    vars(model)[TOKENIZER_ATTRIBUTE] = tokenizer
