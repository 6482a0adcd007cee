"""How much each decoding repeats itself: python -m scripts.experiments.repetition MODEL CORPUS

It continues prompts from CORPUS, and prints the percentages of repeated 4-grams and of words that CORPUS lacks.
"""

import argparse
import json
import random
from statistics import fmean
from typing import Any

import regex
import torch
from torch import Tensor
from transformers import LogitsProcessorList

from hf_gpt1_lstm import InputError, load_model, load_tokenizer
from hf_gpt1_lstm.data.sources import read_lines
from hf_gpt1_lstm.inference.generation import encode_prompt
from hf_gpt1_lstm.inference.repetition import RepeatedPhrasePenalty

WORD = regex.compile(r"\p{Han}|[\p{Latin}\d<>']+|\S")
PASSAGE_LINES = 60  # enough for a prompt and the corpus's own continuation
DECODINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "greedy, repetition_penalty=1.2": {"repetition_penalty": 1.2},
    "no_repeat_ngram_size=3": {"no_repeat_ngram_size": 3},
    "temperature=0.8": {"do_sample": True, "temperature": 0.8},
}


def compute_repeated_fraction(words: list[str], order: int = 4) -> float:
    ngrams = [tuple(words[start : start + order]) for start in range(len(words) - order + 1)]
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0


def build_phrase_penalty(tokenizer: Any, prompt_ids: Tensor, penalty_per_word: float) -> LogitsProcessorList:
    """`RepeatedPhrasePenalty` for each row of a batch."""
    penalties = [RepeatedPhrasePenalty(tokenizer, len(row), penalty_per_word) for row in prompt_ids]

    def penalize_rows(ids: Tensor, scores: Tensor) -> Tensor:
        return torch.cat([penalty(ids[[row]], scores[[row]]) for row, penalty in enumerate(penalties)])

    return LogitsProcessorList([penalize_rows])


def measure_repetition(
    model: str, corpus: str, prompts: int, prompt_tokens: int, new_tokens: int
) -> dict[str, dict[str, float]]:
    loaded_model: Any = load_model(model, device="cpu")
    tokenizer, lines = load_tokenizer(model), [line.strip() for line in read_lines(corpus) if line.strip()]
    if len(lines) < PASSAGE_LINES + prompts:
        raise InputError(f"{corpus} has {len(lines)} non-blank lines, but needs {PASSAGE_LINES + prompts}.")
    starts = random.Random(0).sample(range(len(lines) - PASSAGE_LINES), prompts)
    passages = [encode_prompt(loaded_model, tokenizer, "\n".join(lines[i : i + PASSAGE_LINES])) for i in starts]
    prompt_ids = torch.tensor([ids[:prompt_tokens] for ids in passages])

    continuations = {"corpus": [ids[prompt_tokens:][:new_tokens] for ids in passages]}
    decodings = DECODINGS | {
        f"phrase penalty of {nats}": {"logits_processor": build_phrase_penalty(tokenizer, prompt_ids, nats)}
        for nats in (1, 2, 3)
    }
    for name, options in decodings.items():
        torch.manual_seed(0)
        options = {"do_sample": False, "max_new_tokens": new_tokens, "pad_token_id": 0} | options
        ids = loaded_model.generate(prompt_ids, attention_mask=torch.ones_like(prompt_ids), **options)
        continuations[name] = ids[:, prompt_tokens:].tolist()

    known_words, results = set(WORD.findall("\n".join(lines))), {}
    for name, rows in continuations.items():
        texts = list(map(WORD.findall, tokenizer.batch_decode(rows)))
        is_unknown = [word not in known_words for words in texts for word in words[1:-1]]  # the ends may be partial
        fractions = {"repeated": fmean(map(compute_repeated_fraction, texts)), "non_words": fmean(is_unknown or [0])}
        results[name] = {key: round(100 * fraction, 1) for key, fraction in fractions.items()}
    return results


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("corpus", metavar="CORPUS")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--prompt-tokens", type=int, default=6, help="with a recurrent model's start token")
    parser.add_argument("--new-tokens", type=int, default=64)
    for name, result in measure_repetition(**vars(parser.parse_args(words))).items():
        print(json.dumps({"decoding": name} | result))


if __name__ == "__main__":
    main()
