import random
import re

import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import hf_gpt1_lstm as ours

WORDS = {"cat": "猫", "dog": "狗", "sees": "见", "red": "红", "big": "大", "one": "一"}
SIZES = {"embedding_size": 32, "hidden_size": 32, "attention_size": 32}
SENTENCES = ["Red cat sees dog.", "Big dog sees one.", "One cat."]


def build_pairs(count):
    rng = random.Random(0)
    sentences = [rng.sample(list(WORDS), rng.randint(2, 4)) for _ in range(count)]
    return [(" ".join(words).capitalize() + ".", "".join(map(WORDS.get, words)) + "。") for words in sentences]


def train(out, pairs, **settings):
    settings = SIZES | {"batch_size": 32, "precision": "fp32", "max_steps": 1} | settings
    return ours.train("translation", pairs, out, valid=pairs[:2], **settings).out


def translate(model, texts, **options):
    return [record["prediction"] for record in ours.predict(model, texts, **options)]


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    settings = {"max_steps": 80, "eval_steps": 80, "learning_rate": 0.01, "dropout": 0.0, "copy_augmentation": 0.5}
    return train(tmp_path_factory.mktemp("translator"), build_pairs(400), **settings)


def test_items_are_copied_inside_the_sentence_although_the_data_has_none(translator, caplog):
    items = ["12:30", "Okonkwo", "https://example.com/cat?id=7", "🎉", "{name}", "%s"]
    texts = [f"Red {item} sees dog." for item in items]
    for item, text in zip(items, translate(translator, texts), strict=True):
        assert re.fullmatch(f"[猫狗见红大一]*{re.escape(item)}[猫狗见红大一]*。", text)
    assert not caplog.text
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(translator), AutoTokenizer.from_pretrained(translator)
    outputs = model.generate(**tokenizer([*texts, "***"], padding=True, return_tensors="pt"))
    assert tokenizer.batch_decode(outputs, skip_special_tokens=True) == [*translate(translator, texts), "***"]


@pytest.mark.parametrize("vocabulary", ["bpe", "word"])
def test_lines_without_words_are_unchanged(tmp_path, vocabulary):
    lines = ["***", "12:30", "1. 2. -- 🎉", "...", ""]
    assert translate(train(tmp_path, build_pairs(20), vocabulary=vocabulary), lines) == lines


def test_paragraph_is_the_concatenation_of_its_sentences(translator):
    parts = ours.predict(translator, SENTENCES, n_best=2)
    (record,) = ours.predict(translator, [" ".join(SENTENCES)], n_best=2, alignment=True)
    assert record["prediction"] == "".join(part["prediction"] for part in parts)
    best, second = np.array([[item["score"] for item in part["n_best"]] for part in parts]).T
    expected = [best.mean(), best.mean() - (best - second).min() / 3]
    assert [item["score"] for item in record["n_best"]] == pytest.approx(expected, abs=1e-4)
    source, target, weights = map(record["alignment"].get, ("source", "target", "weights"))
    assert np.shape(weights) == (len(target), len(source)) and np.sum(weights) == pytest.approx(len(target), abs=1e-3)


def test_model_trained_on_paragraphs_reads_them_whole(tmp_path):
    model = train(tmp_path, [(f"{source} {source}", target) for source, target in build_pairs(20)])
    assert ours.predict(model, [" ".join(SENTENCES)], alignment=True)[0]["alignment"]["source"].count("</s>") == 1


def test_task_that_rewrites_numbers_or_names_is_not_constrained(tmp_path):
    numbers = ours.load_model(train(tmp_path / "a", [(f"{n} {n + 1}", f"{n + 1} {n}") for n in range(30)])).config
    assert numbers.copying and not (numbers.keeps_literals or numbers.token_texts)
    names = train(tmp_path / "b", [(f"{a}{b}ov", f"{b}{a}") for a in "BDKLM" for b in "aeiou"])
    assert ours.load_model(names).config.known_words == ""


def test_continued_training_keeps_the_rules_for_literals(translator, tmp_path):
    config = ours.load_model(train(tmp_path, [(f"{n} cat.", "猫。") for n in range(100, 106)], model=translator)).config
    assert config.keeps_literals and config.token_texts and config.known_words


def test_known_words_omit_words_of_one_text_and_grow_in_continued_training(translator, tmp_path):
    pairs = [*build_pairs(20), *[("Secret cat.", "猫。")] * 3, ("Bird cat.", "猫。"), ("Bird dog.", "狗。")]
    config = ours.load_model(train(tmp_path, pairs, model=translator)).config
    assert set(config.known_words.split()) == {"-", "bird", *WORDS}


@pytest.mark.parametrize("task", ["translation", "summarization"])
def test_initial_checkpoint_has_a_pointer(tmp_path, task):
    model = AutoModelForSeq2SeqLM.from_pretrained(
        ours.create_checkpoint(task, tmp_path, "lstm", build_pairs(20), **SIZES)
    )
    assert isinstance(model.pointer, torch.nn.Module) and model.config.token_texts
    assert model.config.keeps_literals == (task == "translation")
