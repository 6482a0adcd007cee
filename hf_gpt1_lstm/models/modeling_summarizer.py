"""A summarizing language model behind an encoder-decoder's interface, for `Seq2SeqTrainer`.

The model reads `start source delimiter target extract`. Here the source and the target are separate arguments, each
as the summarizer's tokenizer encodes one text: `start text delimiter`. B: batch, S: source length, T: target length.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from .modeling_heads import CausalLMHead
from .modeling_utils import IGNORE_INDEX, INIT_REMEDY

DEFAULT_MAX_LENGTH = 20  # transformers' default, which `Seq2SeqTrainer` writes into the model's generation config


def _find_option(option_sets: tuple[dict[str, Any], ...], *names: str) -> Any:
    """The first value that is not None, in the order of `option_sets` and then of `names`."""
    return next((options[name] for options in option_sets for name in names if options.get(name) is not None), None)


class SummarizerHead(CausalLMHead):
    def forward(
        self,
        input_ids: Tensor,  # (B, S)
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,  # (B, T)
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> Any:
        """With `labels`, the logits are theirs. Without, this is the language model, as `generate` needs."""
        if labels is None:
            options = {"position_ids": position_ids, "cache": cache, "logits_to_keep": logits_to_keep}
            return super().forward(input_ids, attention_mask, **options | kwargs)
        start_id, delimiter_id, extract_id = self._get_control_token_ids()
        if not ((labels[:, 0] == start_id) & (labels == delimiter_id).any(dim=1)).all():
            raise ValueError("labels must be `tokenizer(text_target=summaries).input_ids`, padded on the right.")
        target_mask = (labels[:, :-1] == delimiter_id).cumsum(dim=1) == 0
        target_ids = labels[:, 1:].masked_fill(~target_mask | (labels[:, 1:] == delimiter_id), extract_id)
        source_ids, source_mask = self._prepare_sources(input_ids, attention_mask, target_mask.sum(1, keepdim=True))

        input_ids, attention_mask = torch.cat([source_ids, target_ids], 1), torch.cat([source_mask, target_mask], 1)
        is_target = torch.cat([torch.zeros_like(source_mask), target_mask], dim=1)
        if (label_count := kwargs.get("num_items_in_batch")) is not None:  # it includes any pad tokens
            kwargs["num_items_in_batch"] = label_count * is_target.sum() / (labels[:, 1:] != IGNORE_INDEX).sum()
        positions = torch.arange(labels.shape[1], device=labels.device) + source_ids.shape[1] - 2
        labels = input_ids.masked_fill(~is_target, IGNORE_INDEX)
        return super().forward(input_ids, attention_mask, labels=labels, logits_to_keep=positions, **kwargs)

    def generate(self, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """The summaries without their sources. `max_length` and `min_length` count a summary's tokens."""
        if "custom_generate" in kwargs:  # as in `predict`, which prepares the prompts itself
            return super().generate(inputs, *args, **kwargs)
        generation_config = kwargs.get("generation_config") or (args[0] if args else None) or self.generation_config
        option_sets = kwargs, vars(generation_config), vars(self.generation_config)
        max_length = _find_option(option_sets, "max_new_tokens", "max_length")
        target_length = min(DEFAULT_MAX_LENGTH if max_length is None else max_length, self.config.n_positions // 2)
        if (min_length := _find_option(option_sets, "min_new_tokens", "min_length")) is not None:
            kwargs |= {"min_new_tokens": min(min_length, target_length), "min_length": None}
        input_ids = kwargs.pop("input_ids", inputs)
        input_ids, attention_mask = self._prepare_sources(input_ids, kwargs.get("attention_mask"), target_length)
        kwargs |= {"attention_mask": attention_mask.long(), "max_new_tokens": target_length, "max_length": None}
        kwargs.pop("labels", None)
        output = super().generate(input_ids, *args, **kwargs)
        if isinstance(output, Tensor):
            return output[:, input_ids.shape[1] :]
        output.sequences = output.sequences[:, input_ids.shape[1] :]
        return output

    def _get_control_token_ids(self) -> list[int]:
        if self.config.task_format != "summarization" or not self.config.control_token_ids:
            raise ValueError(
                f'{type(self).__name__} needs config.task_format="summarization", and then '
                f"`model.add_task_tokens(tokenizer)`. {INIT_REMEDY}"
            )
        return self.config.control_token_ids

    def _prepare_sources(
        self, input_ids: Tensor, attention_mask: Tensor | None, target_lengths: Tensor | int
    ) -> tuple[Tensor, Tensor]:
        """The sources and their mask, padded on the left, and truncated so that the targets fit the positions."""
        delimiter_id = self._get_control_token_ids()[1]
        mask = input_ids != self.config.pad_token_id if attention_mask is None else attention_mask.bool()
        is_delimiter = (input_ids == delimiter_id) & mask
        if not is_delimiter.any(dim=1).all():
            raise ValueError("A row of input_ids lacks the delimiter. Encode it with the summarizer's tokenizer.")
        mask = is_delimiter | (mask & (mask.cumsum(dim=1) < self.config.n_positions - target_lengths))
        indices = mask.long().argsort(dim=1, stable=True)[:, -int(mask.sum(dim=1).max()) :]
        return input_ids.gather(1, indices), mask.gather(1, indices)
