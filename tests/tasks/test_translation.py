import csv
import json
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import sacrebleu
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq, Seq2SeqTrainer
from transformers import Seq2SeqTrainingArguments as Arguments

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.batching.samplers import LengthGroupedBatchSampler
from hf_gpt1_lstm.data.sources import DataSource, expand_references, read_pairs
from hf_gpt1_lstm.metrics.generation import select_bleu_tokenizer
from hf_gpt1_lstm.plots import attention as attention_plots
from hf_gpt1_lstm.tasks.translation import Translation

WORDS = {"one": "一", "two": "二", "red": "红", "Cat": "猫", "dog": "狗", "big": "大"}
SMALL = {"embedding_size": 32, "hidden_size": 32, "attention_size": 32, "batch_size": 32, "precision": "fp32"}


def build_pairs(count, seed=0):
    rng = random.Random(seed)
    sentences = [rng.sample(list(WORDS), rng.randint(2, 5)) for _ in range(count)]
    return [("".join(map(WORDS.get, words)) + "。", " ".join(words) + ".") for words in sentences]


def train(out, data=None, **settings):
    return ours.train("translation", data or build_pairs(100), out, **SMALL | {"max_steps": 2} | settings)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {"max_steps": 250, "eval_steps": 250, "learning_rate": 0.01, "dropout": 0.0}
    return train(
        tmp_path_factory.mktemp("run"), vocabulary="word", data=space_sources(build_pairs(400)), **settings
    ).out


def space_sources(rows):
    return [(" ".join(source), target) for source, target in rows]


def test_translation_learns_and_metrics_match_sacrebleu(run):
    rows = space_sources(build_pairs(40, seed=1))
    predictions, references = [item["prediction"] for item in ours.predict(run, rows)], [[row[1] for row in rows]]
    assert sum(map(str.__eq__, predictions, references[0], strict=False)) >= 32
    assert ours.evaluate(run, rows) == {
        "bleu": sacrebleu.corpus_bleu(predictions, references).score,
        "chrf": sacrebleu.corpus_chrf(predictions, references).score,
    }


def test_predict_keeps_line_order_for_any_batch_size(run, tmp_path):
    lines = ["红 猫 。", "", "一 大 狗 二 。", "  ", "狗 一 。"]
    (path := tmp_path / "in.txt").write_text("\n".join(lines), encoding="utf-8")
    together = ours.predict(run, path)
    assert together == ours.predict(run, [{"source": line.strip()} for line in lines], batch_size=1)
    assert [bool(item["prediction"]) for item in together] == [True, False, True, False, True]


@pytest.mark.parametrize("plot_format", ["png", "svg"])
def test_n_best_lists_alignments_and_plots(run, tmp_path, plot_format):
    options = {"n_best": 3, "alignment": True, "plots": tmp_path, "plot_format": plot_format}
    record, blank = ours.predict(run, ["红 猫 。", ""], **options)
    assert len({item["text"] for item in record["n_best"]}) == 3 and record["n_best"][0]["text"] == record["prediction"]
    assert record["alignment"]["source"] == ["红 ", "猫 ", "。", "</s>"]
    assert np.sum(record["alignment"]["weights"], axis=1) == pytest.approx([1] * 4, abs=1e-4)
    assert blank.keys() == record.keys() and [path.name for path in tmp_path.iterdir()] == [f"1.{plot_format}"]
    if plot_format == "png":
        assert Image.open(record["plot"]).format == "PNG"
    else:
        assert "猫" in ElementTree.parse(record["plot"]).getroot().itertext()


def test_plot_labels_are_escaped(tmp_path):
    attention_plots.draw_alignment(tmp_path / "a.svg", ["$\\x$", "<b>\0"], ["&"], [[0.5, 0.5]], ["DejaVu Sans"])
    assert {"$\\x$", "<b>·", "&"} <= {*ElementTree.parse(tmp_path / "a.svg").getroot().itertext()}


def test_find_fonts_adds_fallback_for_missing_glyphs(caplog):
    assert attention_plots.find_fonts(["abc"]) == ["DejaVu Sans"]
    assert len(attention_plots.find_fonts(["\N{SCRIPT SMALL G}"])) == 2 and not caplog.text  # matplotlib brings one
    attention_plots.find_fonts(["\U0010fffd"])
    assert "No installed font" in caplog.text


def test_long_lines_are_reported(run, tmp_path, caplog):
    (record,) = ours.predict(run, ["猫 " * 40], alignment=True, beams=1)
    assert len(record["alignment"]["source"]) == 42 and "longer than any source in training" in caplog.text
    assert "more than 32 words, which was translated in parts" in caplog.text
    with pytest.raises(ours.InputError, match="item 2 has 3002 tokens"):
        ours.predict(run, ["猫", "猫" + "-" * 3000])
    train(tmp_path, [*build_pairs(20), ("猫 " * 99, "Cat"), ("", "dog")], valid=build_pairs(3), max_length=50)
    assert "more than 50 source" in caplog.text and "item 21" in caplog.text and "item 22" in caplog.text


def test_whitespace_variants_encode_equally(tmp_path):
    run = train(tmp_path, [row[::-1] for row in build_pairs(40)])
    clean, *others = ours.predict(run, ["red dog", "red\xa0dog ", "red \t dog"], alignment=True, beams=1)
    assert [item["alignment"]["source"] for item in others] == [clean["alignment"]["source"]] * 2
    expected, *actual = AutoTokenizer.from_pretrained(run.out)(["red dog", "red\xa0dog ", " red \t dog"])["input_ids"]
    assert actual == [expected] * 2


def test_validation_sources_are_disjoint_from_training(tmp_path, monkeypatch):
    seen, encode = [], Translation.encode_pairs
    monkeypatch.setattr(Translation, "encode_pairs", lambda *args: seen.append(args[1]) or encode(*args))
    train(tmp_path, [(text, f"{n}") for n in range(10) for text in (f"a {n}", f"A  {n}", f"a {n}")], valid_share=0.5)
    training, held_out = ({text[-1] for text in rows.values["source"]} for rows in seen)
    assert len(held_out) == 5 and not training & held_out


def test_chinese_targets_get_sacrebleus_chinese_tokenizer():
    predictions, references = ["我有两只红猫。"], ["我有一只红猫。"]
    expected = sacrebleu.corpus_bleu(predictions, [references], tokenize="zh").score
    assert Translation().compare_texts(predictions, [references])["bleu"] == expected > 0
    assert [select_bleu_tokenizer([text]) for text in ("The word 猫 is short.", "猫が好きです。")] == ["13a", "char"]


def test_resumed_run_ends_with_identical_weights(tmp_path, monkeypatch):
    settings, get_batch = {"max_steps": 6, "save_steps": 3, "eval_steps": 6}, LengthGroupedBatchSampler.get_batch
    train(tmp_path / "whole", **settings)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(LengthGroupedBatchSampler, "get_batch", lambda *args: 1 / 0 if args[1] == 4 else get_batch(*args))
        train(tmp_path / "resumed", **settings)
    train(tmp_path / "resumed", **settings)
    whole, resumed = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "resumed"))
    torch.testing.assert_close(whole, resumed, rtol=0, atol=0)


def test_continued_training_enables_suppressed_tokens(run, tmp_path):
    rows = [row[::-1] for row in space_sources(build_pairs(200))]
    settings = {"max_steps": 40, "eval_steps": 40, "batch_size": 32, "learning_rate": 0.01, "precision": "fp32"}
    further = ours.train("translation", rows, tmp_path, model=run, **settings)
    assert ours.predict(further, ["red Cat."])[0]["prediction"].endswith("。")


def test_upstream_trainer_and_collator_match_predict_and_accumulate(run, tmp_path):
    tokenizer, config = AutoTokenizer.from_pretrained(run), AutoModelForSeq2SeqLM.from_pretrained(run).config
    rows = space_sources(build_pairs(16))
    data = [tokenizer(source, text_target=target) for source, target in rows]

    def build_trainer(model, **options):
        common = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True, "optim": "sgd"}
        arguments = Arguments(tmp_path, max_steps=1, learning_rate=0.1, predict_with_generate=True, **common | options)
        return Seq2SeqTrainer(model, arguments, DataCollatorForSeq2Seq(tokenizer, model), data)

    output = build_trainer(AutoModelForSeq2SeqLM.from_pretrained(run)).predict(data)
    texts = tokenizer.batch_decode(output.predictions.clip(min=0), skip_special_tokens=True)
    assert texts == [item["prediction"] for item in ours.predict(run, rows)] and output.metrics["test_loss"] < 1

    weights = []
    for size in (16, 4):  # accumulation gives the same update
        torch.manual_seed(0)
        model = AutoModelForSeq2SeqLM.from_config(config)
        build_trainer(model, per_device_train_batch_size=size, gradient_accumulation_steps=16 // size).train()
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("link", ["none", "symlink", "hardlink", "dangling"])
def test_plots_replace_no_other_file(run, tmp_path, link):
    original, path = tmp_path / "original", tmp_path / "2.png"
    original.write_text("mine")
    create = {"none": original.copy, "hardlink": lambda path: path.hardlink_to(original)}
    create.get(link, lambda path: path.symlink_to(original if link == "symlink" else "missing"))(path)
    with pytest.raises(ours.InputError, match=r"2\.png: it exists"):
        ours.predict(run, ["猫", "狗"], plots=tmp_path)
    assert {item.name for item in tmp_path.iterdir()} == {"original", "2.png"}
    assert {item.read_text() for item in tmp_path.iterdir() if item.exists()} == {"mine"}


@pytest.mark.parametrize("plot_format", ["png", "svg"])
def test_concurrent_plots_replace_earlier_plots_and_keep_global_state(tmp_path, plot_format):
    def draw(path):
        attention_plots.draw_alignment(path, ["a"], ["b"], [[1.0]], ["DejaVu Sans"])

    expected = matplotlib.rcParams.copy(), warnings.filters.copy()
    for _ in range(2):
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(draw, attention_plots.create_plot_paths(tmp_path, 3, plot_format)))
    assert (matplotlib.rcParams.copy(), warnings.filters) == expected and len([*tmp_path.iterdir()]) == 3


def test_lists_are_sentences_in_a_source_and_references_in_a_target(tmp_path):
    rows = [(["A.", "B."], ["x", "", "y\nz"]), ("C.", "[1]"), ("D.", [])]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("source", "target"), *rows])
    for data in (rows, tmp_path / "a.csv"):
        pair_rows = read_pairs(DataSource(data), (Translation.source, Translation.target), None, "train")
        values = expand_references(pair_rows).values
        assert (values["source"], values["target"]) == (["A. B.", "A. B.", "C."], ["x", "y\nz", "[1]"])


def test_evaluate_uses_every_reference_and_skips_blank_rows(run):
    sources = [source for source, _ in space_sources(build_pairs(5, seed=1))]
    rows = [(source, item["prediction"]) for source, item in zip(sources, ours.predict(run, sources), strict=True)]
    rows[0] = (rows[0][0], ["something else", rows[0][1]])
    assert ours.evaluate(run, [*rows, ("", "dog"), ("猫", " ")]) == pytest.approx({"bleu": 100, "chrf": 100})


def test_predict_keeps_table_columns(run):
    records = ours.predict(run, [{"id": 1, "source": ""}, {"id": 2, "source": "红 猫 。"}])
    assert [(item["id"], bool(item["prediction"])) for item in records] == [(1, False), (2, True)]


@pytest.mark.parametrize(("deduplicate", "expected"), [(True, 17), (False, 20)])
def test_validation_sources_are_dropped_from_training(tmp_path, deduplicate, expected):
    rows = [(f"source {index}", "target") for index in range(20)]
    valid = [(source.upper(), "other") for source, _ in rows[:3]]
    train(tmp_path, rows, valid=valid, deduplicate_validation=deduplicate)
    assert json.loads((tmp_path / "run.json").read_text())["summary"]["training rows"] == expected


def test_continued_training_writes_new_words_and_keeps_limits(run, tmp_path):
    rows = [(f"{word} 。", "bird") for word in WORDS.values()]
    later = ours.train(
        "translation", rows, tmp_path, model=run, max_steps=20, eval_steps=20, learning_rate=0.01, precision="fp32"
    )
    assert ours.predict(later, ["猫 。"])[0]["prediction"] == "bird"
    before, after = (ours.load_model(name).config.data_format for name in (run, later.out))
    assert all(after[name] >= before[name] for name in ("longest_source", "length_ratio"))
