"""Train an LSTM language model on the lines of a text file, in a loop of your own.

accelerate launch examples/accelerate_loop.py lines.txt runs/lines
"""

import sys
import tempfile
from itertools import islice
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from hf_gpt1_lstm import create_checkpoint


def main(text: str, out: str, epochs: int = 3, batch_size: int = 8, accumulation: int = 2, width: int = 256) -> None:
    accelerator = Accelerator()
    torch.manual_seed(0)
    lines = Path(text).read_text(encoding="utf-8").splitlines()
    with tempfile.TemporaryDirectory() as checkpoint:
        create_checkpoint("lm", checkpoint, "lstm", lines, vocabulary="bpe", embedding_size=width, hidden_size=width)
        model = AutoModelForCausalLM.from_pretrained(checkpoint).train()
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)

    rows = tokenizer([f"\n{line}\n" for line in lines])["input_ids"]  # the line end starts and ends a text
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    loader = DataLoader([{"input_ids": ids} for ids in rows], batch_size, shuffle=True, collate_fn=collator)  # type: ignore[arg-type,var-annotated]
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=5e-3), loader)

    for epoch in range(epochs):
        batches = iter(loader)
        while micro_batches := list(islice(batches, accumulation)):
            # Dividing each pass's loss by the targets of the whole update gives the gradient of one large batch.
            targets = accelerator.reduce(sum((batch["labels"][:, 1:] != -100).sum() for batch in micro_batches))
            loss = 0.0
            for batch in micro_batches:
                scaled_loss = (
                    model(**batch, num_items_in_batch=targets, return_logits=False).loss * accelerator.num_processes
                )
                accelerator.backward(scaled_loss)
                loss += scaled_loss.item()
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.print(f"epoch {epoch + 1}: loss {loss:.3f}")

    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(out)
        tokenizer.save_pretrained(out)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
