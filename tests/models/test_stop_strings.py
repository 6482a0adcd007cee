import pytest
import tiny

from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
@pytest.mark.parametrize("vocabulary", ["word", "char", "bpe"])
def test_generation_ends_at_the_stop_string(family, vocabulary):
    tokenizer = build_tokenizer(["the mill turns slowly tonight"] * 9, vocabulary)
    model, ids = tiny.model(family, "ForCausalLM", vocab_size=len(tokenizer)), tokenizer.encode("the mill turns slowly")
    output = model.generate(
        **tokenizer("the", return_tensors="pt"),
        prefix_allowed_tokens_fn=lambda _, prefix: [ids[len(prefix)]],
        max_length=len(ids),
        stop_strings="mill turns",
        tokenizer=tokenizer,
    )
    assert tokenizer.decode(output[0]).strip() == "the mill turns"
