"""Fine-tune the released GPT-1 on a small sample, save it, load it again and use it."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import hf_gpt1_lstm
from hf_gpt1_lstm.utils.devices import tune_allocator

NEW_REVIEWS = [
    "I loved this book from the first page.",
    "The handle snapped off on the second day.",
    "Our waiter was kind and the fish was perfect.",
    "Two hours of my life that I won't get back.",
]


def main(out: str) -> None:
    sample = Path(__file__).with_name("sample_reviews.csv")
    hf_gpt1_lstm.train("classification", sample, out=out, overwrite=True)

    model = AutoModelForSequenceClassification.from_pretrained(out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    with torch.no_grad():
        probabilities = model(**tokenizer(NEW_REVIEWS, padding=True, return_tensors="pt")).logits.softmax(dim=-1)
    print(f"\nSaved in {out} and loaded again. Its predictions for new text:")
    for review, row in zip(NEW_REVIEWS, probabilities, strict=True):
        print(f"  {model.config.id2label[int(row.argmax())]:<8} {row.max():>4.0%}  {review}")


if __name__ == "__main__":
    tune_allocator()
    main(sys.argv[1])
