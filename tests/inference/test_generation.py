"""`generate` against transformers' own, and its options."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch

from hf_gpt1_lstm import InputError
from hf_gpt1_lstm.inference.generation import decode_continuation, generate_continuation
from hf_gpt1_lstm.tokenization.templates import prepare_for_generation
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer


def build_model(family="lstm", vocabulary="word"):
    tokenizer = build_tokenizer(tiny.task_rows("lm"), vocabulary, min_count=1)
    return tiny.model(family, "ForCausalLM", vocab_size=len(tokenizer)), tokenizer


def generate(loaded, max_new_tokens=12, temperature=None, beams=None, seed=None, **options):
    return generate_continuation(*loaded, "the soup", max_new_tokens, temperature, beams, seed, options)


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
@pytest.mark.parametrize("options", [{}, {"top_p": 0.9, "top_k": 5}, {"num_beams": 3, "repetition_penalty": 1.2}])
def test_seeded_samples_match_upstream_and_preserve_the_global_rng(family, options):
    model, tokenizer = loaded = build_model(family)
    options = options | {"do_sample": True, "temperature": 2.0, "num_return_sequences": 3, "max_new_tokens": 12}
    torch.manual_seed(7)
    output = model.generate(torch.tensor([tokenizer.encode("\n" * (family == "lstm") + "the soup")]), **options)
    rng_state = torch.get_rng_state()
    assert generate(loaded, seed=7, **options) == [text.lstrip() for text in tokenizer.batch_decode(output)]
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_unseeded_samples_differ_and_preserve_the_global_rng():
    loaded = build_model()
    rng_state = torch.get_rng_state()
    assert generate(loaded, 40, do_sample=True) != generate(loaded, 40, do_sample=True)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_seeded_samples_are_reproducible_across_threads():
    loaded, seeds = build_model(), range(12)
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda seed: generate(loaded, temperature=2, seed=seed), seeds))
    assert texts == [generate(loaded, temperature=2, seed=seed) for seed in seeds]


@pytest.mark.parametrize("vocabulary", ["word", "char", "bpe"])
def test_stop_strings_match_the_decoded_continuation(vocabulary):
    loaded, options = build_model(vocabulary=vocabulary), {"temperature": 2, "seed": 1, "max_new_tokens": 30}
    text = generate(loaded, **options)
    stop_string = text[14:22]
    stopped = generate(loaded, stop_strings=["soup was never", stop_string], **options)
    assert stopped.startswith(text[:22])
    assert len(stopped) < 30 < len(text)


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize("use_eos_token", [False, True])
def test_each_returned_sequence_ends_at_its_own_stop(beams, use_eos_token):
    loaded = build_model()
    stop = {"eos_token_id": loaded[1].convert_tokens_to_ids("was")} if use_eos_token else {"stop_strings": "was"}
    texts = generate(loaded, 200, temperature=50, beams=beams, seed=0, num_return_sequences=4, **stop)
    assert len(set(map(len, texts))) > 1
    assert [text.index("was") for text in texts] == [len(text) - 3 for text in texts]


def test_upstream_length_and_beam_options_take_effect():
    loaded = build_model("gpt1")
    assert generate(loaded, None, max_length=7, num_beams=3) == generate(loaded, 5, beams=3)
    assert generate(loaded, None, min_new_tokens=70) == generate(loaded, 70)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0, "do_sample": True}, "contradicts"),
        ({"temperature": 1, "do_sample": False}, "contradicts"),
        ({"temperature": float("nan")}, "finite"),
        ({"beams": 2, "num_beams": 3}, "contradicts"),
        ({"max_length": 30}, "Both"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"min_new_tokens": 13}, "at least 13"),
        ({"return_dict_in_generate": True}, "not supported"),
        ({"temperature": 1, "prompt_lookup_num_tokens": 2}, "not supported"),
        ({"top_p": 0.5, "temperature": 0}, "top_p.* needs sampling"),
        ({"num_return_sequences": 2, "temperature": 0}, "num_return_sequences.* needs sampling"),
        ({"top_p": 90}, "from 0 to 1"),
        ({"top_k": -1}, "at least 0"),
        ({"repetition_penalty": 0}, "above 0"),
        ({"stop_strings": ["was", ""]}, "empty string"),
        ({"temprature": 1}, "temprature"),
    ],
)
def test_options_that_would_be_ignored_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        generate(build_model(), **options)


@pytest.mark.parametrize("vocabulary", ["word", "char", "bpe"])
@pytest.mark.parametrize("prompt", ["", "the", "the soup\n"])
def test_decode_continuation_restores_original_spacing(vocabulary, prompt):
    tokenizer = build_model(vocabulary=vocabulary)[1]
    prepare_for_generation(tokenizer)
    text = "the soup\nthe film was dull"
    prompt_ids, ids = tokenizer.encode("\n" + prompt), tokenizer.encode("\n" + text)
    assert prompt + decode_continuation(tokenizer, prompt, prompt_ids, ids[len(prompt_ids) :]) == text


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"do_sample": False}, {"top_k": 1}, {"temperature": 0, "repetition_penalty": 2}]
)
def test_explicit_greedy_decoding_matches_upstream(family, options):
    model, tokenizer = loaded = build_model(family)
    input_ids = torch.tensor([tokenizer.encode("\n" * (family == "lstm") + "the soup")])
    output = model.generate(
        input_ids, max_new_tokens=30, repetition_penalty=float(options.get("repetition_penalty", 1))
    )
    assert generate(loaded, 30, **options) == tokenizer.decode(output[0]).lstrip()


@pytest.mark.parametrize("options", [{"top_k": 5}, {"top_p": 0.9}, {"num_return_sequences": 3}])
def test_sampling_options_imply_a_temperature_of_1(options):
    loaded = build_model()
    assert generate(loaded, seed=0, **options) == generate(loaded, seed=0, temperature=1, **options)


def test_options_that_do_not_change_the_distribution_keep_the_default_output():
    model, tokenizer = loaded = build_model("gpt1")
    expected = generate(loaded, 30)
    assert expected != generate(loaded, 30, temperature=0)
    assistant = tiny.model("gpt1", "ForCausalLM", vocab_size=len(tokenizer), n_layer=1)
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    for name, value in [
        ("repetition_penalty", 1),
        ("prompt_lookup_num_tokens", 4),
        ("assistant_model", model),
        ("assistant_model", assistant),
    ]:
        assert generate(loaded, 30, **{name: value}) == expected
