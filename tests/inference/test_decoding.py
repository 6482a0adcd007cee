import random
from itertools import product

import pytest
import tiny
import torch

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.inference.decoding import InferenceConfig, decode

EOS_ID = 2
SOURCES = [[3, 1, 0, 3, EOS_ID], [1, EOS_ID], [0, 0, 3, EOS_ID]]


class IdTokenizer:
    @staticmethod
    def decode(ids):
        return " ".join(map(str, ids))


def build_seq2seq(seed=0, **fields):
    torch.manual_seed(seed)
    config = ours.AttentionSeq2SeqConfig(vocab_size=8, embedding_size=6, hidden_size=6, attention_size=4, **fields)
    model = ours.AttentionSeq2SeqForConditionalGeneration(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.7)
    model.lm_head.bias[4:] = -torch.inf  # four tokens are few enough for exhaustive search
    return model


@pytest.mark.parametrize(("seed", "penalty", "input_feeding"), [(0, 0.0, False), (1, 0.5, True), (2, 1.0, False)])
def test_wide_beam_search_matches_exhaustive_search(seed, penalty, input_feeding):
    model, limit = build_seq2seq(seed, input_feeding=input_feeding), 3
    inference = InferenceConfig(beams=40, n_best=6, length_penalty=penalty)
    for source, hypotheses in zip(
        SOURCES, decode(model, IdTokenizer, tiny.pad(SOURCES), inference, limit), strict=True
    ):
        scores = {}
        for words in (words for length in range(limit + 1) for words in product([0, 1, 3], repeat=length)):
            labels = torch.tensor([[*words, EOS_ID][:limit]])  # at the limit, the end token has probability 1
            logprob = -model(torch.tensor([source]), labels=labels, num_items_in_batch=1).loss.item()
            scores[IdTokenizer.decode(words)] = logprob / (len(words) + 1) ** penalty
        best = sorted(scores, key=scores.get, reverse=True)[:6]
        assert [hypothesis.text for hypothesis in hypotheses] == best
        assert [hypothesis.score for hypothesis in hypotheses] == pytest.approx(
            [scores[text] for text in best], abs=1e-4
        )


@pytest.mark.parametrize("beams", [1, 3])
def test_decode_applies_length_limit_and_attention_per_row(beams):
    model, limits, inference = build_seq2seq(), [2, 7, 4], InferenceConfig(beams=beams, alignment=True)
    model.lm_head.bias[EOS_ID] = -30
    batched = decode(model, IdTokenizer, tiny.pad(SOURCES), inference, limits)
    for source, limit, (best,) in zip(SOURCES, limits, batched, strict=True):
        ((unbatched,),) = decode(model, IdTokenizer, tiny.pad([source]), inference, limit)
        assert best.ids == unbatched.ids and len(best.ids) == limit and not best.is_complete
        torch.testing.assert_close(best.attention[:, : len(source)], unbatched.attention)


def test_attention_matches_upstream_cross_attentions():
    model, inputs = build_seq2seq(), tiny.pad(SOURCES[:1])
    ((best,),) = decode(model, IdTokenizer, inputs, InferenceConfig(beams=1, alignment=True), 5)
    steps = model.generate(**inputs, max_new_tokens=5, output_attentions=True, return_dict_in_generate=True)
    torch.testing.assert_close(best.attention, torch.cat([step[0][0, 0] for step in steps.cross_attentions]))


def test_decode_does_not_modify_encoder_outputs():
    model, inputs, inference = build_seq2seq(), tiny.pad(SOURCES), InferenceConfig(beams=3, n_best=2)
    encoded = {"encoder_outputs": model.encoder(**inputs), "attention_mask": inputs["attention_mask"]}
    results = [decode(model, IdTokenizer, batch, inference, 4) for batch in (inputs, encoded, encoded)]
    expected, first, second = ([[hypothesis.ids for hypothesis in row] for row in rows] for rows in results)
    assert first == second == expected


def test_left_padded_prompts_match_unbatched_prompts():
    model, prompts = tiny.model("gpt1", "ForCausalLM"), [[5, 6, 7, 8], [9]]
    options = {
        "inference": InferenceConfig(beams=3, n_best=2),
        "max_new_tokens": 4,
        "eos_token_id": 22,
        "pad_token_id": 0,
    }
    for prompt, hypotheses in zip(
        prompts, decode(model, IdTokenizer, tiny.pad(prompts, "left"), **options), strict=True
    ):
        (unbatched,) = decode(model, IdTokenizer, tiny.pad([prompt]), **options)
        assert [hypothesis.ids for hypothesis in hypotheses] == [hypothesis.ids for hypothesis in unbatched]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beams": 2, "n_best": 3}, "Raise beams"),
        ({"beams": 999}, "256"),
        ({"length_penalty": float("nan")}, "between"),
    ],
)
def test_invalid_search_options_raise_input_error(options, message):
    with pytest.raises(ours.InputError, match=message):
        decode(build_seq2seq(), IdTokenizer, tiny.pad(SOURCES), InferenceConfig(**options), 3)


@pytest.mark.parametrize("family", ["seq2seq", "gpt1"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 1},
        {"num_beams": 1, "repetition_penalty": 1.5},
        {"num_beams": 4, "length_penalty": 1.5, "min_new_tokens": 1},
        {"num_beams": 3, "early_stopping": True, "no_repeat_ngram_size": 2},
        {"num_beams": 3, "early_stopping": "never", "length_penalty": 0.2},
        {"num_beams": 2, "encoder_no_repeat_ngram_size": 2},
    ],
)
def test_beam_search_matches_upstream(family, options):
    model, rng = build_seq2seq(1) if family == "seq2seq" else tiny.model("gpt1", "ForCausalLM"), random.Random(0)
    if family == "seq2seq":  # its outputs should differ from row to row
        model.lm_head.bias[:], model.decoder.norm.bias[:], model.decoder.readout.bias[:] = 0, 0, 0
        model.decoder.norm.weight[:] = 2
    rows = [[rng.randrange(8) for _ in range(rng.randint(1, 6))] for _ in range(24)]
    inputs, beams = tiny.pad(rows, "right" if family == "seq2seq" else "left"), options["num_beams"]
    options = options | {"eos_token_id": [EOS_ID, 5], "pad_token_id": 0}
    upstream = model.generate(**inputs, **options, max_new_tokens=13, num_return_sequences=beams)
    upstream = upstream[:, 1 if family == "seq2seq" else 6 :].unflatten(0, (24, beams)).tolist()
    lengths = set()
    for hypotheses, expected in zip(
        decode(model, IdTokenizer, inputs, InferenceConfig(beams=beams), 12, **options), upstream, strict=True
    ):
        if hypotheses[0].is_complete:  # the two end a row at its limit differently
            assert hypotheses[0].ids == expected[0][: len(hypotheses[0].ids)]
            lengths.add(len(hypotheses[0].ids))
    assert len(lengths) > 1


@pytest.mark.parametrize("saved_options", [{"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 2}])
def test_saved_cache_and_lookup_options_are_overridden(saved_options):
    model, inputs = tiny.model("gpt1", "ForCausalLM"), tiny.pad([[5, 6, 7, 8], [9]], "left")
    expected = decode(model, IdTokenizer, inputs, InferenceConfig(beams=1), 6, eos_token_id=22)
    model.generation_config.update(**saved_options)
    assert decode(model, IdTokenizer, inputs, InferenceConfig(beams=1), 6, eos_token_id=22) == expected


def test_best_hypothesis_heads_n_best_list_with_positive_sequence_bias():
    options = {"max_new_tokens": 8, "sequence_bias": [[[1, 1], 4.0]]}
    for seed in range(4):
        best, n_best_lists = (
            decode(build_seq2seq(seed), IdTokenizer, tiny.pad(SOURCES), InferenceConfig(beams=3, n_best=n), **options)
            for n in (1, 2)
        )
        assert [row[0].ids for row in best] == [row[0].ids for row in n_best_lists]
