"""A setup that would train silently wrong under `Trainer` either works, or raises before the first step."""

import json
import pickle
import shutil

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from ecosystem import CLASSES, DECODER, STORED, WORDS, build_case, build_word_tokenizer, save_upstream_gpt
from PIL import Image
from tiny_images import vision_config
from torch.testing import assert_close

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.models.task_tokens import SUPPRESSED_TOKEN_BIAS
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

TRANSLATOR, CAPTIONER = CLASSES[-2:]


@pytest.mark.parametrize("head", tiny.HEADS[2:])
def test_new_head_requires_a_delimiter(head, tmp_path):
    case = build_case(f"GPT1{head}")
    case.model = getattr(ours, f"GPT1{head}").from_pretrained(STORED / "lm-gpt1")
    case.model.resize_token_embeddings(max(tiny.VOCAB, case.model.config.vocab_size), mean_resizing=False)
    with pytest.raises(ValueError, match=r"no delimiter. Call `model.add_task_tokens"):
        case.build_trainer(tmp_path).train()


@pytest.mark.parametrize("name", ["LSTMForSequenceClassification", "GPT1ForTokenClassification"])
def test_head_rejects_rows_without_its_template(name, tmp_path):
    case = build_case(name)
    case.rows[3]["input_ids"][-1] = 3
    with pytest.raises(ValueError, match="lacks the extract token"):
        case.build_trainer(tmp_path).train()


@pytest.mark.parametrize("name", ["LSTMForCausalLM", "GPT1ForSequenceClassification", TRANSLATOR])
def test_tokenizer_with_more_ids_is_rejected(name, tmp_path):
    case = build_case(name)
    case.rows[0]["input_ids"][1] = tiny.VOCAB
    with pytest.raises(ValueError, match=f"token id {tiny.VOCAB}, but config.vocab_size={tiny.VOCAB}"):
        case.build_trainer(tmp_path).train()


def test_labels_without_an_end_token_are_rejected(tmp_path):
    case = build_case(TRANSLATOR)
    case.rows = [row | {"labels": [3, *row["labels"], 4]} for row in case.rows]
    with pytest.raises(ValueError, match="generation would never stop"):
        case.build_trainer(tmp_path).train()


def test_pad_tokens_after_the_end_token_are_not_targets(tmp_path):
    expected, case = build_case(TRANSLATOR, pad_token_id=19), build_case(TRANSLATOR, pad_token_id=19)
    case.rows = [row | {"labels": [*row["labels"], *[19] * 12][:12]} for row in case.rows]
    assert_close(case.model(**case.collate()).loss, expected.model(**expected.collate()).loss)
    for trained in (expected, case):
        trained.build_trainer(tmp_path).train()
    assert_close(case.model.state_dict(), expected.model.state_dict())


def test_suppressed_target_tokens_become_trainable(tmp_path):
    case = build_case(TRANSLATOR)
    expected = case.model(**case.collate()).loss.item()
    case.model.lm_head.bias.data[5:] = SUPPRESSED_TOKEN_BIAS
    assert case.build_trainer(tmp_path).train().training_loss < expected
    is_allowed = case.model.lm_head.bias > SUPPRESSED_TOKEN_BIAS / 2
    assert {*is_allowed.nonzero().flatten().tolist()} == {*range(5), *(i for row in case.rows for i in row["labels"])}


def test_only_a_pretrained_backbone_is_frozen_by_default():
    def build_config():
        return ours.ImageCaptionerConfig(vision_config=vision_config("resnet"), **DECODER)

    model = transformers.AutoModelForImageTextToText.from_config(build_config())
    assert all(weight.requires_grad for weight in model.encoder.backbone.parameters())
    model = type(model)(build_config(), model.encoder.backbone)
    assert not any(weight.requires_grad for weight in model.encoder.backbone.parameters())


def test_processor_encodes_captions_for_training():
    directory, captions = STORED / "captioning-resnet", ["A plain red square.", "A square"]
    processor, model = transformers.AutoProcessor.from_pretrained(directory), ours.load_model(directory, device="cpu")
    images = [Image.new("RGB", (32, 32), color) for color in ("red", "blue")]
    inputs = processor(images, text_target=captions)
    rows = processor.tokenizer(captions)["input_ids"]
    assert [[i for i in row if i != -100] for row in inputs["labels"].tolist()] == rows
    output = model(**inputs)
    assert_close(output.loss, F.cross_entropy(output.logits.flatten(0, 1), inputs["labels"].flatten()))

    padded = processor(images, text=captions, padding="max_length", max_length=12)
    assert padded["input_ids"].shape == (2, 12)
    assert_close(model(**padded, labels=padded["input_ids"]).loss, output.loss)
    del padded["decoder_input_ids"]  # as `Seq2SeqTrainer` does; the captions must not become prompts
    assert torch.equal(model.generate(**padded), model.generate(padded["pixel_values"]))


@pytest.mark.parametrize("head", tiny.HEADS[3:])
def test_auto_classes_give_our_heads_for_upstream_checkpoints(head, tmp_path):
    upstream = save_upstream_gpt(tmp_path)
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(tmp_path)
    assert type(model) is getattr(ours, f"GPT1{head}") and type(model.config) is ours.GPT1Config
    input_ids = torch.tensor([[3, 4, 5]])
    assert_close(model.base_model(input_ids)[0], upstream.base_model(input_ids)[0], atol=1e-4, rtol=1e-4)


def test_upstream_configs_and_models_take_task_tokens(tmp_path):
    save_upstream_gpt(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path, num_labels=3)
    for model_class in (ours.GPT1ForSequenceClassification, transformers.OpenAIGPTForSequenceClassification):
        model, tokenizer = model_class.from_pretrained(tmp_path, config=config), ours.load_tokenizer(tmp_path)
        ours.add_task_tokens(model, tokenizer)
        assert model(**tokenizer(["a", "b c"], padding=True, return_tensors="pt")).logits.shape == (2, 3)


def test_tagger_reads_any_row_that_fits_the_positions():
    model = tiny.model("gpt1", "ForTokenClassification", n_positions=8)
    rows = [[3, 4, 5, 6, 7, 8], [9, 10]]
    logits = model(**tiny.pad(rows)).logits
    expected = model.score(model.base_model(torch.tensor([rows[0][-2:] + rows[0]]))[0])[0, 2:]
    assert_close(logits[0], expected, atol=1e-4, rtol=1e-4)
    assert_close(logits[1, :2], model(**tiny.pad(rows[1:])).logits[0], atol=1e-4, rtol=1e-4)


def test_configs_accept_pytorch_names_and_keep_stored_sizes(tmp_path):
    assert len(ours.LSTMModel(ours.LSTMConfig(num_layers=3, input_size=4, hidden_size=4, vocab_size=4)).layers) == 3
    assert ours.GPT1Config(num_layers=3).n_layer == ours.AttentionSeq2SeqConfig(num_layers=3).num_hidden_layers == 3
    path = shutil.copytree(STORED / "lm-lstm", tmp_path / "stored") / "config.json"
    fields = json.loads(path.read_bytes())
    path.write_text(json.dumps(fields | {"num_layers": 7}))  # as it was saved when the name had no effect
    assert ours.load_model(path.parent).config.num_hidden_layers == fields["num_hidden_layers"]


def test_new_tokenizer_truncates_and_separates_pairs():
    tokenizer = build_word_tokenizer()
    assert len(tokenizer.encode("a " * 600, truncation=True)) == ours.GPT1Config().n_positions
    assert tokenizer.encode("a", "b") == tokenizer.encode("a\nb\n")


def test_retrained_tokenizer_keeps_byte_fallback(tmp_path):
    build_tokenizer(WORDS * 2, "bpe").save_pretrained(tmp_path / "old")
    tokenizer = pickle.loads(pickle.dumps(ours.load_tokenizer(tmp_path / "old")))
    tokenizer.train_new_from_iterator(tiny.task_rows("lm"), 300).save_pretrained(tmp_path / "new")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "new")
    assert len(tokenizer) <= 300
    assert tokenizer.decode(tokenizer.encode("the 汤\nwas"), skip_special_tokens=True).strip() == "the 汤\nwas"
