"""Continued training appends to a vocabulary and to the model's embeddings."""

import pytest
import torch
from transformers import AutoTokenizer, ResNetConfig

import hf_gpt1_lstm
from hf_gpt1_lstm.loading.embeddings import grow_embeddings
from hf_gpt1_lstm.tokenization.encoding import PAD
from hf_gpt1_lstm.tokenization.templates import CONTROL_TOKENS, add_task_template
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer, extend_vocabulary

# The vocabulary, the first training text, and the second one.
CORPORA = [
    ("word", "the cat sat", "the fox jumps"),
    ("word", "Hello, cat!", "Hello; quick fox?"),
    ("char", "the cat sat", "the fox jumps"),
    ("chinese-words", "我们喜欢北京", "我们学习中文"),
]


@pytest.mark.parametrize(("vocabulary", "old_text", "new_text"), CORPORA)
def test_extension_keeps_ids_and_adds_repeated_entries(vocabulary, old_text, new_text, tmp_path):
    tokenizer = build_tokenizer([old_text] * 9, vocabulary)
    add_task_template(tokenizer)
    old_vocab, old_ids = tokenizer.get_vocab(), tokenizer.encode(old_text)
    for text in (new_text, "z z"):  # an extended vocabulary can be extended again
        extend_vocabulary(tokenizer, [text] * 9 + ["Ω"])
    tokenizer.save_pretrained(tmp_path)
    for extended in (tokenizer, AutoTokenizer.from_pretrained(tmp_path)):
        vocab = extended.get_vocab()
        assert old_vocab.items() < vocab.items()
        assert sorted(vocab.values()) == list(range(len(extended)))
        assert extended.encode(old_text) == old_ids
        assert extended.decode(extended.encode(new_text), skip_special_tokens=True).strip() == new_text
        assert "Ω" not in vocab
        for token in (PAD, *CONTROL_TOKENS):
            assert vocab[token] not in extended.encode(f"a {token} b", add_special_tokens=False)


def test_extension_respects_vocab_size_and_skips_bpe():
    words, subwords = (build_tokenizer(["the cat sat"] * 9, vocabulary) for vocabulary in ("word", "bpe"))
    word_vocab, subword_vocab = words.get_vocab(), subwords.get_vocab()
    for tokenizer in (words, subwords):
        extend_vocabulary(tokenizer, ["fox fox jumps"] * 9, vocab_size=len(tokenizer) + 1)
    assert words.get_vocab() == word_vocab | {"fox": len(word_vocab)}
    assert subwords.get_vocab() == subword_vocab


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "class_name",
    [
        "LSTMForCausalLM",
        "LSTMForSequenceClassification",
        "GPT1ForCausalLM",
        "GPT1ForTokenClassification",
        "AttentionSeq2SeqForConditionalGeneration",
        "ImageCaptionerForConditionalGeneration",
    ],
)
def test_resized_model_keeps_weights_and_reloads(class_name, tied, tmp_path):
    tokenizer = build_tokenizer(["the cat sat"] * 9, "word")
    model_class = getattr(hf_gpt1_lstm, class_name)
    sizes = (
        {"n_embd": 8, "n_layer": 1, "n_head": 2} if "GPT1" in class_name else {"embedding_size": 8, "hidden_size": 8}
    )
    if "Image" in class_name:
        sizes |= {"vision_config": ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1]), "feature_size": 4}
    model = model_class(model_class.config_class(vocab_size=len(tokenizer), tie_word_embeddings=tied, **sizes))
    old_weights = {name: weight.clone() for name, weight in model.named_parameters()}
    embedding_class = type(model.get_input_embeddings())
    extend_vocabulary(tokenizer, ["the fox jumps"] * 9)
    grow_embeddings(model, tokenizer)
    assert type(model.get_input_embeddings()) is embedding_class
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == tied
    model.save_pretrained(tmp_path)
    reloaded = model_class.from_pretrained(tmp_path)
    assert len(reloaded.lm_head.weight) == len(reloaded.get_input_embeddings().weight) == len(tokenizer)
    for name, weight in reloaded.named_parameters():
        assert torch.equal(weight[: len(old_weights[name])], old_weights[name])
