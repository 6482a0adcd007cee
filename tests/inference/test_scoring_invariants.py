"""Unknown words never raise a score, and fragments never outrank their sentences."""

import math
import random

import pytest
import tiny

from hf_gpt1_lstm import evaluate, load_model, load_tokenizer, rank, score, train
from hf_gpt1_lstm.inference.scoring import Candidate, Score, sort_candidates
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

SENTENCES = [
    f"the {noun} was {adjective}" for noun in tiny.THINGS for adjective in tiny.MOODS["good"] + tiny.MOODS["bad"]
]
NO_DROPOUT = {"dropout": 0, "weight_dropout": 0}


@pytest.fixture(scope="module", params=["word", "char"])
def trained_model(request, tmp_path_factory):
    """A third of the lines have a word or character that occurs once, so <unk> is a likely token."""
    lines = SENTENCES * 2 + [f"the {chr(0x3B1 + index)} was {chr(0x430 + index)}" for index in range(48)]
    random.Random(0).shuffle(lines)
    settings = {"vocabulary": request.param, "min_count": 2, "max_steps": 120, "eval_steps": 120} | NO_DROPOUT
    run = tiny.train("lm", tmp_path_factory.mktemp("lm"), data=lines, valid=lines, **settings)
    return load_model(run.out), load_tokenizer(run.out)


@pytest.mark.parametrize("end", [False, True])
def test_substituting_unknown_word_never_increases_logprob(trained_model, end):
    vocabulary = sorted({word for sentence in SENTENCES for word in sentence.split()})
    for sentence in ("the soup was great", "was was dull the", "the ☃ was poor"):
        words = sentence.split()
        for index in range(len(words)):
            known, unknown = (
                score(
                    *trained_model, [" ".join([*words[:index], word, *words[index + 1 :]]) for word in group], end=end
                )
                for group in (vocabulary, ["é", "zxqv", "<unk>"])
            )
            assert max(record.logprob for record in unknown) < min(record.logprob for record in known)


def test_consecutive_unknown_characters_are_penalized_per_character():
    pytest.importorskip("rjieba")
    tokenizer = build_tokenizer(["我们喜欢看书。", "他们喜欢写字。"] * 3, "chinese-words", min_count=1)
    model = tiny.model("lstm", "ForCausalLM", vocab_size=len(tokenizer))
    separate, fused = score(model, tokenizer, ["龘我鱻", "龘犇鱻"])
    assert (separate.unknown, fused.unknown) == (2, 1)
    assert fused.logprob < separate.logprob


def test_rank_puts_a_sentence_before_all_its_fragments(trained_model):
    for sentence in SENTENCES[::7]:
        words = sentence.split()
        assert rank(*trained_model, [" ".join(words[:length]) for length in range(5)])[0].text == sentence
        assert rank(*trained_model, [f"{sentence} the .", f"{sentence} was", sentence])[0].text == sentence


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        # Each row is (text, logprob, probability of the end token).
        ([("it is", -9, 1e-4), ("no", -20, 0.9), ("it is good", -50, 0.4), ("x", -60, 0.9)], [1, 2, 0, 3]),
        ([("a", -1, 1e-6), ("a b", -2, 1e-3), ("a  b c", -3, 0.9), ("a", -1, 1e-6)], [2, 1, 0, 3]),
        ([("It is", -9, 1e-4), ('It is "good."', -50, 1e-4)], [1, 0]),
        ([("我喜欢", -9, 1e-4), ("我喜欢书。", -50, 1e-4)], [1, 0]),
        ([("It is. So is he.", -50, 0.9), ("It is.", -9, 1e-4)], [1, 0]),
        ([("it is it is", -50, 0.9), ("it is", -9, 0.8), ("it is it", -30, 0.1)], [1, 0, 2]),
        ([("the cats", -50, 0.9), ("the cat", -9, 0.01)], [1, 0]),
    ],
)
def test_only_fragments_are_moved_after_their_sentences(rows, expected):
    candidates = [Candidate(Score(text, logprob, 1, 0), "", math.log(end)) for text, logprob, end in rows]
    assert sort_candidates(candidates) == [candidates[index].score for index in expected]


def test_continued_training_starts_new_words_at_their_frequency(tmp_path):
    pretrained = tiny.train("lm", tmp_path / "old", data=SENTENCES, max_steps=20, **NO_DROPOUT)
    lines = [sentence.replace("was", "seemed") for sentence in SENTENCES] + ["a rare pair", "rare the soup"]
    assert evaluate(pretrained, lines[:48])["oov_rate"] == 0.25
    run = train("lm", lines, tmp_path / "new", lines, pretrained.out, max_steps=1, learning_rate=1e-9, min_count=1)
    assert run.metrics["oov_rate"] == 0
    bias = load_model(run.out).lm_head.bias[load_tokenizer(run.out).convert_tokens_to_ids(["seemed", "rare"])]
    assert (bias[0] - bias[1]).item() == pytest.approx(math.log(49 / 3), abs=1e-3)


def test_trained_model_never_predicts_pad_token(trained_model):
    model, tokenizer = trained_model
    probabilities = model(**tokenizer("the soup", return_tensors="pt").to(model.device)).logits.softmax(dim=-1)
    assert probabilities[..., tokenizer.pad_token_id].max() < 1e-30
