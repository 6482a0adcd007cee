"""The default decoding of `generate`, against a search of the text itself."""

import random

import pytest
import tiny
import torch

from hf_gpt1_lstm import generate
from hf_gpt1_lstm.inference.repetition import PENALTY_PER_WORD, RepeatedPhrasePenalty
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer


def compute_penalties(tokenizer, ids):
    """(steps, vocabulary): the penalties before each token of `ids`, which follow a prompt of the same tokens."""
    processor, scores = RepeatedPhrasePenalty(tokenizer, len(ids)), torch.zeros(1, len(tokenizer))
    return -torch.cat([processor(torch.tensor([ids + ids[:step]]), scores) for step in range(len(ids))])


@pytest.mark.parametrize(
    ("vocabulary", "alphabet", "separator"),
    [(name, ["soup", "was", "don't"], " ") for name in ("word", "char", "bpe")]
    + [(name, "宝玉道", "") for name in ("char", "bpe")],
)
def test_penalty_is_proportional_to_the_longest_repeated_context(vocabulary, alphabet, separator):
    words = random.Random(0).choices(alphabet, k=30)
    text = separator.join(words)
    tokenizer = build_tokenizer([text] if vocabulary == "char" else list(alphabet), vocabulary, min_count=1)
    ids = tokenizer.encode(text)
    expected = [
        max(n for n in range(i + 1) if not n or any(words[j - n : j + 1] == words[i - n : i + 1] for j in range(n, i)))
        for i in range(len(words))
    ]
    actual = compute_penalties(tokenizer, ids)[range(len(ids)), ids] / PENALTY_PER_WORD
    assert [n for n in actual.tolist() if n] == [n for n in expected if n]


def test_loop_without_spaces_is_penalized():
    tokenizer = build_tokenizer(["ab"], "char", min_count=1)
    ids = tokenizer.encode("ab" * 32)
    assert compute_penalties(tokenizer, ids).any()


def test_default_ends_the_loop_of_exact_greedy_decoding():
    tokenizer = build_tokenizer(tiny.task_rows("lm"), "word", min_count=1)
    model = tiny.model("lstm", "ForCausalLM", vocab_size=len(tokenizer))

    def count_repeated_ngrams(**options):
        ids = tokenizer.encode(generate(model, "the soup", tokenizer=tokenizer, max_new_tokens=40, **options))
        return len(ids) - 5 - len({tuple(ids[index : index + 6]) for index in range(len(ids) - 5)})

    assert count_repeated_ngrams() == 0 < count_repeated_ngrams(temperature=0)


@pytest.mark.parametrize("vocabulary", ["word", "char"])
def test_penalty_after_rejected_tokens_equals_that_of_a_new_processor(vocabulary):
    rng, tokenizer = random.Random(0), build_tokenizer(["a b"], vocabulary, min_count=1)
    alphabet, scores = tokenizer.encode("a b"), torch.zeros(1, len(tokenizer))
    processor, ids = RepeatedPhrasePenalty(tokenizer, 0), []
    for _ in range(40):
        ids = ids[: max(0, len(ids) - rng.randrange(4))] + rng.choices(alphabet, k=rng.randrange(6))
        input_ids = torch.tensor([ids], dtype=torch.long)
        assert torch.equal(processor(input_ids, scores), RepeatedPhrasePenalty(tokenizer, 0)(input_ids, scores))
