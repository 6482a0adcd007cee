"""Word probabilities against exhaustive enumeration, and regions against the whole text."""

import itertools
import math
import random

import pandas as pd
import pytest
import tiny
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import TokenizersBackend

from hf_gpt1_lstm import InputError, rank, score
from hf_gpt1_lstm.inference.score_tables import flatten_scores
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer
from hf_gpt1_lstm.tokenization.words import find_boundary_token_ids

CORPUS = ["As the man shot, the woman (a nurse) didn't yell.", "The man's dog fled. 他说好。"] * 3


def build_tiny_tokenizer(marker):
    """Every text has one tokenization, so all of a word's probability is on the tokens that are scored."""
    if marker == " ":
        return build_tokenizer(["ab, ab,"], "char", min_count=1)
    entries = [(token, -1.0) for token in ("\n", "a", "b", ",", marker + "a", marker + "b")]
    backend = Tokenizer(models.Unigram(entries, unk_id=0))
    is_byte_level = marker == "Ġ"
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False) if is_byte_level else pre_tokenizers.Metaspace(marker)
    return TokenizersBackend(tokenizer_object=backend, eos_token="\n")


def build_model(tokenizer, family="lstm", **fields):
    return tiny.model(family, "ForCausalLM", vocab_size=len(tokenizer), **fields)


@torch.no_grad()
def enumerate_strings(model, tokenizer, marker, length):
    """The string and the probability of every sequence of `length` tokens."""
    ids = torch.cartesian_prod(*[torch.arange(len(tokenizer))] * length)
    inputs = torch.nn.functional.pad(ids[:, :-1], (1, 0), value=tokenizer.eos_token_id)
    probabilities = model(inputs).logits.double().softmax(dim=-1).gather(2, ids[..., None]).prod(dim=1).flatten()
    pieces = [token.replace(marker, " ") for token in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))]
    end_ids = tokenizer.eos_token_id, tokenizer.pad_token_id
    pieces = ["\n" if index in end_ids else piece for index, piece in enumerate(pieces)]
    strings = ("".join(pieces[index] for index in row) for row in ids.tolist())
    return list(zip(strings, probabilities.tolist(), strict=True))


@pytest.mark.parametrize("marker", ["Ġ", "▁", " "])
def test_word_probabilities_match_exhaustive_enumeration(marker):
    tokenizer = build_tiny_tokenizer(marker)
    model = build_model(tokenizer)
    strings, leading_space = enumerate_strings(model, tokenizer, marker, 5), " " * (marker == "▁")

    def get_probability(words, endings=" \n"):
        """That the text begins with these complete words."""
        prefixes = tuple(leading_space + " ".join(words) + ending for ending in endings)
        return math.fsum(probability for text, probability in strings if text.startswith(prefixes)) if words else 1

    for text in ["a", "ab", "a b", "a, b", "b ab"] + ["a b a b", "ab a,"] * (marker != " "):
        words = text.split()
        prefix_logprobs = [math.log(get_probability(words[:count])) for count in range(len(words) + 1)]
        expected = [after - before for before, after in itertools.pairwise(prefix_logprobs)]
        end_logprob = math.log(get_probability(words, "\n")) - prefix_logprobs[-1]

        (line,) = score(model, tokenizer, [text], per="word")
        assert [span.logprob for span in line.spans] == pytest.approx(expected, abs=1e-4)
        assert line.logprob == pytest.approx(score(model, tokenizer, [text])[0].logprob, abs=1e-4)
        regions = score(model, tokenizer, [{"item": 1, "word": word} for word in words], document_columns="item")
        assert [-region.surprisal * math.log(2) for region in regions] == pytest.approx(expected, abs=1e-4)
        (last,) = score(model, tokenizer, words[-1:], context=" ".join(words[:-1]), per="word")
        assert last.spans[0].logprob == pytest.approx(expected[-1], abs=1e-4)
        (ended,) = score(model, tokenizer, [text], per="word", end=True)
        if marker != " ":  # whose pad token would also count as the end
            assert [span.logprob for span in ended.spans] == pytest.approx([*expected, end_logprob], abs=1e-4)
        assert sum(span.logprob for span in ended.spans) == pytest.approx(ended.logprob, abs=1e-4)


def test_boundary_tokens_follow_the_vocabulary_type():
    vocab = {"<unk>": 0, "\n": 1, "a": 2, "##a": 3, "a</w>": 4, "Ġ": 5, "<0x20>": 6}
    for model, expected in [
        (models.WordPiece(vocab, unk_token="<unk>"), {0, 1, 2, 4, 5, 6}),
        (models.BPE(vocab, [], end_of_word_suffix="</w>"), set()),
        (models.WordLevel(vocab, "<unk>"), set()),
        (models.BPE(vocab, [], byte_fallback=True), {1, 6}),  # outside a byte-level vocabulary, Ġ is a letter
    ]:
        tokenizer = TokenizersBackend(tokenizer_object=Tokenizer(model), eos_token="\n", unk_token="<unk>")
        assert find_boundary_token_ids(tokenizer) == expected


@pytest.mark.parametrize(
    ("vocabulary", "text", "options"),
    [("word", "The man shot, the dog", {}), ("bpe", "他说好。", {}), ("bpe", "The dog", {"word_boundary": False})],
)
def test_words_without_a_boundary_token_sum_to_the_total(vocabulary, text, options):
    tokenizer = build_tokenizer(CORPUS, vocabulary)
    (line,) = score(build_model(tokenizer), tokenizer, [text], per="word", **options)
    assert sum(span.logprob for span in line.spans) == pytest.approx(line.logprob)


@pytest.mark.parametrize("vocabulary", ["bpe", "char", "word"])
@pytest.mark.parametrize(("context", "end"), [("", False), ("The dog fled.", True)])
def test_regions_partition_their_document(vocabulary, context, end):
    tokenizer, rng = build_tokenizer(CORPUS, vocabulary), random.Random(0)
    model = build_model(tokenizer, "gpt1", n_positions=8)  # shorter than the document
    text = "As the man shot, the woman (a nurse) didn't yell."
    pieces = ["As the", "man shot", ",", "the woman", "(", "a nurse", ")", "didn't yell", "."]
    rows = []
    for item in range(3):
        regions = [rng.choice(["", " "]) + piece + rng.choice(["", " "]) for piece in pieces]
        for _ in range(4):
            regions.insert(rng.choice([0, len(regions), rng.randrange(len(regions))]), rng.choice(["", " ", None]))
        rows += [{"item": item, "text": region} for region in regions]
    options = {"context": context, "end": end}
    (whole,) = score(model, tokenizer, [text], per="token", **options)
    scores = score(model, tokenizer, pd.DataFrame(rows), document_columns=["item"], per="token", **options)
    assert [region.columns for region in scores] == rows

    for document in itertools.batched(scores, len(pieces) + 4, strict=True):
        tokens = [span for region in document for span in region.spans]
        assert [span.logprob for span in tokens] == pytest.approx([span.logprob for span in whole.spans], abs=1e-4)
        assert sum(region.surprisal for region in document) == pytest.approx(whole.surprisal, abs=1e-3)
        for region in document:
            assert "".join(span.text for span in region.spans).replace(" ", "") == region.text.replace(" ", "")
            if not region.text.strip() and not (end and region is document[-1]):
                assert (region.logprob, region.surprisal, region.entropy, region.tokens) == (0, 0, None, 0)


def test_tokenized_vocabulary_keeps_the_space_before_punctuation():
    tokenizer = build_tokenizer(["he shot , she did n't ."] * 3, "word")
    rows = [{"item": 1, "text": text} for text in ("he shot", ",", "she did", "n't")]
    scores = score(build_model(tokenizer), tokenizer, rows, document_columns="item")
    assert [(region.tokens, region.unknown) for region in scores] == [(2, 0), (1, 0), (2, 0), (1, 0)]


def test_final_punctuation_of_the_context_is_not_scored():
    tokenizer = build_tokenizer(CORPUS, "word")  # in which ", " is a token
    assert score(build_model(tokenizer), tokenizer, ["the"], context="man shot,")[0].tokens == 1


@torch.no_grad()
def test_top_tokens_come_from_the_same_forward_pass():
    tokenizer, calls = build_tokenizer(["the cat sat"] * 3, "char"), []
    model = build_model(tokenizer, "gpt1")
    # The word's distribution follows the space, which is a token of its own.
    expected = model(torch.tensor([tokenizer.encode("\nthe ")])).logits[0, -1].softmax(dim=-1).topk(2)
    model.transformer.h[0].register_forward_hook(lambda *_: calls.append(1))
    rows = pd.DataFrame({"line": [1, 1], "word": ["the", "cat"]})
    records = list(flatten_scores(score(model, tokenizer, rows, document_columns="line", per="word", top_k=2)))
    assert len(calls) == 1
    assert [(record["input_line"], record["word"]) for record in records] == [(1, "the"), (1, "cat")]
    tokens = [token.replace("\n", "</s>") for token in tokenizer.convert_ids_to_tokens(expected.indices)]
    assert [records[1][f"top_token_{rank}"] for rank in (1, 2)] == tokens
    assert [records[1][f"top_probability_{rank}"] for rank in (1, 2)] == pytest.approx(expected.values.tolist(), 1e-4)
    (line,) = score(model, tokenizer, ["cat"], top_k=1000)
    assert sum(item.probability for item in line.top_tokens) == pytest.approx(1, abs=1e-5)


def test_document_values_are_normalized_but_keep_their_case(caplog):
    tokenizer = build_tokenizer(CORPUS, "char")
    rows = [{"item": item, "text": "a"} for item in ("é1", "e\u0301１ ", "2", "É1.")]
    scores = score(build_model(tokenizer), tokenizer, rows, document_columns="item")
    assert [region.tokens for region in scores] == [1, 2, 1, 1]
    assert "item 4 starts a new document, although item='É1.' differs from item='é1' of the list, item 1" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("item,side,text\n1,a,x\n2,a,y\n1.0,a,z", "line 4: the document with item='1', side='a' began at .*line 2"),
        ("item,side,text\n1,a,x\n1,,y", "line 3: column 'side' is blank"),
        ("item,side,text\n,,x", "line 2: column 'item' is blank"),
        ("item,text\n1,x", "line 2: the document column 'side' is missing"),
        ("item,side,context,text\n1,a,c,x\n1,a,d,y", "line 3: the context differs"),
        ("item,side,text,word\n1,a,x y.,x\n1,a,x y.,y\n1,a,x y.,.", "line 2: every row .* column 'word'"),
    ],
)
def test_invalid_documents_name_the_row(tmp_path, content, message):
    tokenizer = build_tokenizer(CORPUS, "char")
    (path := tmp_path / "items.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        score(build_model(tokenizer), tokenizer, path, document_columns="item,side")
    with pytest.raises(InputError, match="does not apply"):
        rank(build_model(tokenizer), tokenizer, path, document_columns="item")


@pytest.mark.parametrize("word_boundary", [True, False])
def test_entropy_of_a_word_follows_its_separate_space(word_boundary):
    tokenizer = build_tokenizer(["ab, ab,"], "char", min_count=1)
    model, options = build_model(tokenizer), {"word_boundary": word_boundary}
    tokens = score(model, tokenizer, ["ab ba"], per="token", **options)[0].spans
    expected = pytest.approx([tokens[0].entropy, tokens[3 if word_boundary else 2].entropy], abs=1e-5)
    words = score(model, tokenizer, ["ab ba"], per="word", **options)[0].spans
    assert [(word.text, word.start) for word in words] == [("ab", 0), ("ba", 3)]
    assert [word.entropy for word in words] == expected
    rows = [{"item": 1, "word": "ab"}, {"item": 1, "word": "ba"}]
    regions = score(model, tokenizer, rows, document_columns="item", per="token", **options)
    assert [region.entropy for region in regions] == expected
    assert "(end)" not in regions._repr_html_()


def test_top_tokens_name_the_bytes_of_a_character():
    tokenizer = build_tokenizer(CORPUS, "bpe")
    (line,) = score(build_model(tokenizer), tokenizer, ["The"], top_k=len(tokenizer))
    assert {"<0xE4>", "<0xE5>"} <= {item.token for item in line.top_tokens}


def test_input_column_with_the_name_of_a_result_is_kept_in_every_row():
    tokenizer = build_tokenizer(CORPUS, "char")
    model, rows = build_model(tokenizer), pd.DataFrame({"item": 1, "word": ["他说", "好"], "tokens": [5, 1]})
    words = score(model, tokenizer, rows, document_columns="item", per="word").to_pandas()
    assert (words.input_word.tolist(), words.word.tolist()) == (["他说", "他说", "好"], ["他", "说", "好"])
    regions = score(model, tokenizer, rows, document_columns="item").to_pandas()
    assert (regions.input_tokens.tolist(), regions.tokens.tolist()) == ([5, 1], [2, 1])


def test_tokenized_vocabulary_gets_spaces_between_chinese_words():
    tokenizer = build_tokenizer(["he shot , she did n't . 我们 喜欢"] * 3, "word")
    model = build_model(tokenizer)
    expected = [span.logprob for span in score(model, tokenizer, ["我们 喜欢"], per="word")[0].spans]
    regions = score(model, tokenizer, pd.DataFrame({"item": 1, "word": ["我们", "喜欢"]}), document_columns="item")
    assert [region.logprob for region in regions] == pytest.approx(expected, abs=1e-4)
    assert score(model, tokenizer, ["喜欢"], context="我们")[0].logprob == pytest.approx(expected[1], abs=1e-4)


def test_token_that_spans_rows_is_reported(caplog):
    tokenizer = build_tokenizer(CORPUS, "word")
    model = build_model(tokenizer)
    score(model, tokenizer, pd.DataFrame({"item": 1, "word": ["shot", ",", "the", "(", "a"]}), document_columns="item")
    assert not caplog.text
    regions = score(model, tokenizer, pd.DataFrame({"item": 1, "word": ["man", "'s"]}), document_columns="item")
    assert [region.tokens for region in regions] == [0, 1]
    assert """item 1 ends inside the token "man's\"""" in caplog.text
