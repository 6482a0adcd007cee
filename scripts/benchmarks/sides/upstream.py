"""transformers' own GPT-1 classes, alone and under minicons."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor
from transformers import OpenAIGPTConfig, OpenAIGPTDoubleHeadsModel, OpenAIGPTLMHeadModel, PreTrainedTokenizerFast

from ..worker import Timer

Batch = dict[str, Tensor]


def _load(kind: Any, directory: Path, device: str) -> Any:
    """An upstream class, with the weights that our model saved."""
    fields = json.loads((directory / "config.json").read_text(encoding="utf-8"))
    names = ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head")
    model = kind.from_pretrained(directory, config=OpenAIGPTConfig(**{name: fields[name] for name in names}))
    if kind is OpenAIGPTDoubleHeadsModel:
        with safe_open(directory / "model.safetensors", "pt") as weights:
            head = weights.get_tensor("score.weight")
        model.multiple_choice_head.summary = torch.nn.Linear(head.shape[1], head.shape[0], bias=False)
        model.multiple_choice_head.summary.load_state_dict({"weight": head})
    return model.to(device)


def _loss(model: Any, batch: Batch) -> Tensor:
    batch = {name: tensor.to(model.device) for name, tensor in batch.items()}
    if "labels" not in batch:
        return model(**batch, labels=batch["input_ids"]).loss
    ids, mask = batch["input_ids"], batch["attention_mask"]  # (examples, rows, length)
    targets = ids.masked_fill(mask == 0, -100)
    output = model(ids, attention_mask=mask.flatten(0, 1), mc_token_ids=mask.sum(dim=-1) - 1, labels=targets)
    # A score for each option, or class scores that add up over an example's rows.
    logits = output.mc_logits if output.mc_logits.ndim == 2 else output.mc_logits.sum(dim=1)
    lm_loss = output.loss
    if not model.training:  # the paper averages within each row first, which the check must match
        losses = F.cross_entropy(output.logits[..., :-1, :].movedim(-1, 1), targets[..., 1:], reduction="none")
        lm_loss = (losses.sum(dim=-1) / mask[..., 1:].sum(dim=-1)).mean()
    return F.cross_entropy(logits, batch["labels"]) + 0.5 * lm_loss


def update(timer: Timer, directory: Path, check: Batch, batches: list[Batch], precision: str, fused: bool) -> None:
    """The first batch is the warm-up."""
    model = _load(OpenAIGPTDoubleHeadsModel if "labels" in check else OpenAIGPTLMHeadModel, directory, timer.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=fused or None)
    with torch.no_grad():
        timer.pause(loss=_loss(model.eval(), check).item())
    for number, batch in enumerate(batches):
        with torch.autocast(timer.device, torch.bfloat16, enabled=precision == "bf16"):
            loss = _loss(model.train(), batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        (timer.lap if number else timer.pause)()


def generate_with(timer: Timer, model: Any, prompts: list[list[int]], count: int, repeats: int) -> None:
    """Greedy decoding of exactly `count` tokens. The warm-up also gives their log-probabilities."""
    ids = torch.tensor(prompts, device=model.device)
    # The upstream class does not extend an attention mask, and prompts of one length need none.
    workload = partial(model.generate, ids, max_new_tokens=count, do_sample=False, eos_token_id=None, pad_token_id=None)
    timer.pause()
    output = workload(return_dict_in_generate=True, output_logits=True)
    tokens = output.sequences[:, ids.shape[1] :]
    logprobs = sum(logits.float().log_softmax(dim=-1).amax(dim=-1) for logits in output.logits)
    timer.pause(tokens=tokens.tolist(), logprobs=torch.as_tensor(logprobs).tolist())
    timer.repeat(workload, repeats)


def generate(timer: Timer, directory: Path, prompts: list[list[int]], count: int, repeats: int) -> None:
    generate_with(timer, _load(OpenAIGPTLMHeadModel, directory, timer.device), prompts, count, repeats)


def minicons(timer: Timer, directory: Path, rows: list[list[int]], repeats: int) -> None:
    from minicons.scorer import IncrementalLMScorer

    tokenizer = PreTrainedTokenizerFast.from_pretrained(directory)
    scorer = IncrementalLMScorer(
        _load(OpenAIGPTLMHeadModel, directory, timer.device), timer.device, tokenizer=tokenizer
    )
    order = sorted(range(len(rows)), key=lambda index: len(rows[index]))

    def workload(size: int) -> list[list[float]]:
        scores: dict[int, list[float]] = {}
        for selected in (order[start : start + size] for start in range(0, len(order), size)):
            batch = tokenizer.pad({"input_ids": [rows[index] for index in selected]}, return_tensors="pt")
            scores.update(zip(selected, scorer.sequence_score(batch, reduction=Tensor.tolist), strict=True))
        return [scores[index] for index in range(len(rows))]

    timer.pause()
    size = timer.select_fastest((8, 24), lambda size: partial(workload, size))
    timer.pause(setting=f"batches of {size}")
    for _ in range(repeats):
        token_logprobs = workload(size)
        timer.lap(logprobs=list(map(sum, token_logprobs)), token_logprobs=token_logprobs)
