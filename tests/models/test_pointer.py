import random

import pytest
import tiny
import torch
import torch.nn.functional as F
from models.execution_modes import assert_matches, use_mode
from torch.testing import assert_close
from transformers.modeling_outputs import BaseModelOutput

from hf_gpt1_lstm import AttentionSeq2SeqConfig, AttentionSeq2SeqForConditionalGeneration
from hf_gpt1_lstm.inference.decoding import InferenceConfig, decode
from hf_gpt1_lstm.models.copy_augmentation import augment_pair
from hf_gpt1_lstm.models.source_spans import LITERAL, SHORT_LITERAL, WORD, TokenTexts, is_unseen_name
from hf_gpt1_lstm.tokenization.copying import add_script_boundary_spaces, serialize_token_texts
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

END = 1  # the line end
CORPUS = ["the dog sees the cat at 12.", "a cat eats, and the dog runs at 12!", "狗看见猫。", "猫看见狗。"] * 2
TOKENIZER = build_tokenizer(CORPUS, "bpe", min_count=2)
add_script_boundary_spaces(TOKENIZER)
TOKEN_TEXTS = serialize_token_texts(TOKENIZER)
VOCABULARY = TokenTexts(TOKEN_TEXTS)
PAIRS = [
    ("the dog sees Kim at 9:45.", "at 9:45 Kim sees 9:4 cats"),
    ("{a} eats {b}", "{b} eats {a}"),
    ("猫看见🎉。", "the cat 🎉"),
    ("a cat", "Kim"),
]


def encode(text):
    return [*TOKENIZER(text).input_ids, END]


def build_model(**fields):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(TOKENIZER), "embedding_size": 8, "hidden_size": 12, "attention_size": 6, "dropout": 0}
    copying = {"copying": True, "token_texts": TOKEN_TEXTS, "copy_augmentation": 0, "eos_token_id": END}
    return AttentionSeq2SeqForConditionalGeneration(AttentionSeq2SeqConfig(**sizes | copying | fields)).eval()


def build_batch(pairs=PAIRS, side="right"):
    sources, targets = ([encode(text) for text in texts] for texts in zip(*pairs, strict=True))
    targets = tiny.pad(targets)
    return tiny.pad(sources, side) | {"labels": targets["input_ids"].masked_fill(targets["attention_mask"] == 0, -100)}


def list_spans(text, types, known_words=frozenset()):
    ids = encode(text)
    spans = VOCABULARY.find_spans(ids, known_words)
    return ["".join(VOCABULARY.decode(ids[start:end])).strip() for start, end, kind in spans if kind in types]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see https://a.b/c-d?e=1, or me@x.org.", ["https://a.b/c-d?e=1", "me@x.org"]),
        ("{{ user name }}'s cat has %s and %(n)s!", ["{{ user name }}", "%s", "%(n)s"]),
        ("call +49 30 1234, at -5.5", ["+49 30 1234", "-5.5"]),
        ("a 35-year-old in 4-abc-7", ["35", "4-abc-7"]),
        ("在12:30看见👍🏽。", ["12:30", "👍🏽"]),
        ("9:45에 만나요", ["9:45"]),
        ("open notes.txt in /usr/bin", ["notes.txt", "/usr/bin"]),
        ("he/she didn’t, at 5 a.m.", ["5"]),
        ("1, 2 ... ?", ["1, 2 ... ?"]),
        ("a <b>red dog</b> runs😀 &amp; eats...and—25—sits", ["<b>", "</b>", "😀 &amp;", "25"]),
        ("a well-known “dog”", []),
    ],
)
def test_literals_are_found_in_token_ids(text, expected):
    assert list_spans(text, (LITERAL, SHORT_LITERAL)) == expected


def test_unseen_capitalized_words_are_literals():
    known_words = {"anna", "wood", "bench", "on", "a"}
    assert list_spans("Anna O'Neil zzz on a Woodbench, Tom", (LITERAL,), known_words) == ["O'Neil", "Tom"]
    assert list_spans('a "Tom" on (Kim) a eBay', (LITERAL,), known_words) == ['"Tom"', "(Kim)", "eBay"]
    assert list_spans("at 12 Tom's", (SHORT_LITERAL, WORD)) == ["at", "12", "Tom", "s"]
    assert [is_unseen_name(word, known_words) for word in ("Benches", "Hollingswood", "On")] == [False, True, False]


def test_token_texts_agree_with_tokenizer_and_script_spaces_are_lossless():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices(["the", "cat", "at", "1", "2", " ", "猫", "。", "é", "🎉", "{", "."], k=8))
        ids = TOKENIZER(text := " ".join(text.split()) or "a").input_ids
        assert TOKENIZER.decode(ids).strip() == text
        assert VOCABULARY.encode("".join(VOCABULARY.decode(ids))) == ids
    assert encode("猫the")[1:] == encode("the")


@pytest.mark.parametrize("keeps_literals", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_logits_are_normalized_and_independent_of_cache_and_batch(keeps_literals, side):
    model, batch = build_model(keeps_literals=keeps_literals), build_batch(side=side)
    expected = model(**batch, output_attentions=True)
    assert_close(expected.logits.exp().sum(dim=2), torch.ones(batch["labels"].shape), atol=1e-4, rtol=0)
    assert_close(expected.cross_attentions[0].sum(dim=3)[:, 0], torch.ones(batch["labels"].shape))
    cache, logits = None, []
    for part in model.prepare_decoder_input_ids_from_labels(batch.pop("labels")).tensor_split([3, 4, 5], dim=1):
        output = model(**batch, decoder_input_ids=part, cache=cache)
        cache, logits = output.cache, [*logits, output.logits]
    assert_close(torch.cat(logits, dim=1).exp(), expected.logits.exp())
    for row, pair in zip(expected.logits, PAIRS, strict=True):
        (unbatched,) = model(**build_batch([pair])).logits
        assert_close(row[: len(unbatched)].exp(), unbatched.exp())


@torch.no_grad()
def test_word_probability_is_the_sum_of_copying_and_generating():
    model, mixtures = build_model(), []
    model.pointer.register_forward_hook(lambda _, inputs, output: mixtures.append(output))
    model.pointer.feature_proj.bias[0] = 12  # the two terms are then of similar size
    word = encode("xy")[:-1]
    output = model(torch.tensor([encode("xy")]), labels=torch.tensor([word]), output_hidden_states=True)
    generator = model.lm_head(output.decoder_hidden_states[1][0]).softmax(dim=1)[range(len(word)), word]
    ((gates,), (copies,), (continued,), _) = mixtures[0]
    gates, starts = gates / (1 - continued.sum(dim=1)), copies[:, 0]
    assert len(word) == 3 and len(set(word)) == 3
    assert_close((-output.loss * 3).exp(), starts[0] + (gates * generator).prod(), atol=0, rtol=1e-3)


@torch.no_grad()
def test_output_does_not_depend_on_the_length_of_a_literal():
    model = build_model(keeps_literals=True)
    short, long = (
        build_batch([(f"the {text} runs", f"a {text} eats")]) for text in ("7:7", "https://x.org/" + "7" * 40)
    )
    logits = [model(**batch).logits[0, -len(encode("eats")) :] for batch in (short, long)]
    assert_close(*(values.exp() for values in logits), atol=1e-4, rtol=0)


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_training_loss_matches_logits_with_and_without_them(smoothing):
    model, batch = build_model(label_smoothing=smoothing).train(), build_batch()
    output, is_target = model(**batch, output_hidden_states=True), batch["labels"] != -100
    uniform_loss = -model.lm_head(output.decoder_hidden_states[1][is_target]).log_softmax(dim=1).mean()
    expected = (1 - smoothing) * F.cross_entropy(output.logits.mT, batch["labels"]) + smoothing * uniform_loss
    losses = expected, output.loss, model(**batch, return_logits=False).loss
    gradients = [torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for loss in losses]
    for loss, gradient in zip(losses[1:], gradients[1:], strict=True):
        assert_close((loss, gradient), (expected, gradients[0]), atol=1e-4, rtol=1e-3)
    assert all(gradient.any() for gradient in gradients[0])


@pytest.mark.parametrize("mode", ["bf16", "fp16", "hooks", "checkpointing", "replica", "fused_loss"])
def test_training_step_matches_eager(mode):
    results = []
    for name in (mode, "eager"):
        with use_mode(build_model(label_smoothing=0.1).train(), name, "cpu") as (model, forward):
            loss = forward(**build_batch([("at 1:2", "1:2")])).loss
        results.append((loss, torch.cat([part.flatten() for part in torch.autograd.grad(loss, [*model.parameters()])])))
    for actual, expected in zip(*results, strict=True):
        assert_matches(actual, expected.detach(), mode)


@pytest.mark.parametrize("beams", [1, 3])
def test_generation_copies_each_literal_once_even_if_suppressed(beams):
    model = build_model(keeps_literals=True, known_words="the sees and")
    model.lm_head.bias.data.fill_(-100)[END] = 0
    model.pointer.feature_proj.bias.data[0] = 20
    texts = ["the %s sees %s and {a}, {b}", "150 and 15", "Zoë sees 🎉", "* * * ..."]
    inputs = tiny.pad(list(map(encode, texts)))
    outputs = TOKENIZER.batch_decode(model.generate(**inputs, num_beams=beams, max_new_tokens=30)[:, 1:])
    outputs = [text.partition("\n")[0].strip() for text in outputs]
    assert outputs == ["%s %s {a} {b}", "150 15", "Zoë 🎉", "* * * ..."]
    assert [best.text for (best,) in decode(model, TOKENIZER, inputs, InferenceConfig(beams=beams), 30)] == outputs


def test_no_suffix_follows_a_literal():
    model, (suffix_id,) = build_model(), VOCABULARY.encode("s")
    model.lm_head.bias.data[suffix_id] = 30
    logits = model(**build_batch([("at 1:2", "1:2")])).logits[0]
    assert logits[0, suffix_id].exp() > 0.01 and logits[-1, suffix_id].exp() < 1e-20


def test_augmentation_edits_aligned_words():
    source, target = encode("the dog sees"), encode("at cat and")
    weights, results = torch.eye(4)[[2, 1, 0, 3]].numpy(), []  # the words are in reverse order
    for seed in range(100):
        if pair := augment_pair(VOCABULARY, source, target, weights, random.Random(seed)):
            results.append([TOKENIZER.decode(ids).split() for ids in pair])
    for new_source, new_target in results:
        assert {*new_source} - {"the", "dog", "sees"} == {*new_target} - {"at", "cat", "and"} != set()
        assert ("the" in new_source, "sees" in new_source) == ("and" in new_target, "at" in new_target)
    assert len(results) > 50 and any("the" not in new_source for new_source, _ in results)


def test_augmentation_is_seeded_and_only_in_training():
    def compute_loss(model, seed):
        torch.manual_seed(seed)
        return model(**build_batch()).loss.item()

    model, plain = build_model(copy_augmentation=1), build_model()
    assert compute_loss(model, 0) == compute_loss(plain, 1)
    losses = [compute_loss(model.train(), seed) for seed in (0, 0, 1)]
    assert losses[0] == losses[1] != losses[2] and min(losses) > compute_loss(plain.train(), 0)


def test_training_in_another_loop_clears_known_words():
    model = build_model(known_words="the")
    model(**build_batch())
    model.train()(**build_batch(), num_items_in_batch=10)
    assert model.config.known_words == "the"
    model(**build_batch())
    assert model.config.known_words == ""


def test_encoder_outputs_need_source_ids():
    model, batch = build_model(), build_batch()
    states = model.encoder(**batch).last_hidden_state
    with pytest.raises(ValueError, match="lacks source_ids"):
        model(encoder_outputs=BaseModelOutput(states), labels=batch["labels"])
    embeddings = model.get_input_embeddings()(batch.pop("input_ids"))
    assert model(**batch, inputs_embeds=embeddings).loss.isfinite()
