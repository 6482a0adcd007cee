import json
import string

import pytest
import torch
from transformers import AutoTokenizer, OpenAIGPTConfig, OpenAIGPTLMHeadModel, OpenAIGPTTokenizer, TokenizersBackend

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.loading.pretrained import load_tokenizer
from hf_gpt1_lstm.tokenization.encoding import encode_batch, encode_with_offsets
from hf_gpt1_lstm.tokenization.templates import EXTRACT, add_task_template
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

RELEASED_MODEL_ID = "openai-community/openai-gpt"


def build_upstream_tokenizer():
    letters = string.ascii_lowercase + string.digits + string.punctuation + "é"
    vocab = ["<unk>", *letters, *(letter + "</w>" for letter in letters), "\n</w>"]
    return OpenAIGPTTokenizer({token: index for index, token in enumerate(vocab)}, [])


@pytest.fixture(scope="module", params=["converted", "reloaded"])
def gpt1(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("upstream")
    build_upstream_tokenizer().save_pretrained(directory)
    OpenAIGPTConfig().save_pretrained(directory)
    tokenizer = load_tokenizer(directory)
    if request.param == "converted":
        return tokenizer
    tokenizer.save_pretrained(directory)
    return AutoTokenizer.from_pretrained(directory)


def test_gpt1_keeps_its_ids_and_follows_the_convention(gpt1):
    assert type(gpt1) is TokenizersBackend
    assert gpt1.get_vocab() == build_upstream_tokenizer().get_vocab()
    assert gpt1.encode("\n") == gpt1.encode(gpt1.bos_token) == [len(gpt1) - 1]
    assert gpt1.eos_token_id == gpt1.bos_token_id == len(gpt1) - 1
    assert (gpt1.pad_token_id, gpt1.model_max_length) == (0, 512)
    assert list(gpt1("a")) == ["input_ids", "attention_mask"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("I don’t, can't, cannot", "i do n't , ca n't , can not"),
        ("Mr. O'Neil's U.S. café", "mr. o'neil 's u.s. café"),
        ("“Wait…” — at 10:30!!", '" wait ... " - at 10:30 !!'),
        ("\ufeffone \r\n\r\n two\u00a0soft\u00adly", "one \n two softly"),
    ],
)
def test_gpt1_splits_words_as_in_its_training(gpt1, text, words):
    assert "".join(gpt1.tokenize(text)).split("</w>")[:-1] == words.split(" ")


@pytest.mark.parametrize(
    "text",
    [
        "hello, world.\ni don't know; she's gonna pay $1,000.50 (or 5%)!\n",
        '"well," he said, "it\'s well-known..."\n"and/or?" she asked. "no."',
        'an "open quote\nand a "closed" one',
    ],
)
def test_gpt1_decodes_to_ordinary_spacing(gpt1, text):
    ids = gpt1.encode(text)
    assert gpt1.decode(ids) == gpt1.decode(ids, skip_special_tokens=True) == f" {text}"
    # Pipelines and streamers find the new text by cutting off the decoded prompt.
    for length, token in enumerate(gpt1.tokenize(text), start=1):
        if token.endswith("</w>"):
            assert f" {text}".startswith(gpt1.decode(ids[:length]))


def test_gpt1_offsets_index_unnormalized_text(gpt1):
    text = "\ufeff “É” …\r\n🙂 I’d"
    offsets = gpt1(text, return_offsets_mapping=True).offset_mapping
    assert [text[start:end] for start, end in offsets] == [*"“É”………\n🙂I’d"]


def test_fine_tuned_upstream_tokenizer_keeps_added_tokens(tmp_path):
    upstream = build_upstream_tokenizer()
    upstream.add_special_tokens({"sep_token": "<speaker>"})
    upstream.save_pretrained(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.get_vocab() == upstream.get_vocab()
    assert tokenizer.encode("<speaker> don't\n") == upstream.encode("<speaker> don't\n")


@pytest.mark.parametrize(
    "config_fields",
    [{"use_cache": False}, {"architectures": ["OpenAIGPTForSequenceClassification"]}, {"architectures": ["GPT1Model"]}],
)
def test_fine_tuned_checkpoint_keeps_upstream_preprocessing(config_fields, tmp_path):
    upstream, text = build_upstream_tokenizer(), "I don't like the café"
    upstream.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "openai-gpt"} | config_fields))
    load_tokenizer(tmp_path).save_pretrained(tmp_path / "copy")
    for tokenizer in (load_tokenizer(tmp_path), load_tokenizer(tmp_path / "copy")):
        assert tokenizer(text).data == upstream(text).data
        assert tokenizer.get_vocab() == upstream.get_vocab()
        assert tokenizer.bos_token_id == tokenizer.eos_token_id == len(upstream) - 1


def test_mistyped_path_is_not_sent_to_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").mkdir()
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *args, **kwargs: pytest.fail("The Hub was queried."))
    with pytest.raises(InputError, match="private/model"):
        load_tokenizer("private/model")


def test_encoding_neither_reads_nor_changes_the_shared_backend_settings(gpt1):
    expected = gpt1("a b c", return_offsets_mapping=True)
    gpt1("a b c", truncation=True, max_length=1, padding="max_length")
    state = gpt1.backend_tokenizer.to_str()
    (encoding,) = encode_with_offsets(gpt1, ["a b c"])
    assert encode_batch(gpt1, ["a b c"]) == [encoding.ids] == [expected.input_ids]
    assert encoding.offsets == expected.offset_mapping
    assert gpt1.backend_tokenizer.to_str() == state


def test_other_tokenizers_load_as_saved_and_their_code_is_not_run(tmp_path):
    tokenizer = build_tokenizer(["Some text."])
    add_task_template(tokenizer)
    tokenizer.save_pretrained(tmp_path)
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text("raise SystemExit('The code was run.')")
    assert load_tokenizer(tmp_path).encode("Some") == tokenizer.encode("Some")


def test_directory_without_valid_tokenizer_raises_input_error(tmp_path):
    with pytest.raises(InputError, match=tmp_path.name):
        load_tokenizer(tmp_path)
    OpenAIGPTConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="no vocabulary"):
        load_tokenizer(tmp_path)
    build_tokenizer(["Some text."]).save_pretrained(tmp_path)
    for corrupt_content in ('{"version', "{}", '{"added_tokens": []}'):
        (tmp_path / "tokenizer.json").write_text(corrupt_content)
        with pytest.raises(InputError, match=tmp_path.name):
            load_tokenizer(tmp_path)


@pytest.mark.slow
def test_released_tokenizer_keeps_upstream_vocabulary():
    tokenizer = load_tokenizer(RELEASED_MODEL_ID)
    assert tokenizer.get_vocab() == AutoTokenizer.from_pretrained(RELEASED_MODEL_ID).get_vocab()
    assert (len(tokenizer), tokenizer.eos_token_id) == (40_478, 40_477)
    assert tokenizer.tokenize("Don’t go.\n") == ["do</w>", "n't</w>", "go</w>", ".</w>", "\n</w>"]
    add_task_template(tokenizer)
    assert [index for index in tokenizer.encode(EXTRACT) if index > 40_477] == [40_478, 40_480]


@pytest.mark.slow
@torch.no_grad()
def test_original_preprocessing_lowers_surprisal_of_contractions():
    model = OpenAIGPTLMHeadModel.from_pretrained(RELEASED_MODEL_ID)
    converted, upstream = load_tokenizer(RELEASED_MODEL_ID), AutoTokenizer.from_pretrained(RELEASED_MODEL_ID)

    def compute_surprisal(tokenizer, sentence):
        ids = torch.tensor([[converted.bos_token_id, *tokenizer.encode(sentence)]])
        return model(ids, labels=ids).loss * (ids.numel() - 1)

    for sentence in [
        "I don't think she's coming back tonight.",
        "We couldn't find the keys, so we'll have to walk.",
        "You're sure he didn't see us?",
        "They've been waiting, and I'm not ready.",
    ]:
        assert compute_surprisal(converted, sentence) < compute_surprisal(upstream, sentence) - 1
