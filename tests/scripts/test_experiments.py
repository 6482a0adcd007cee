"""scripts/reproduce, on synthetic files and tiny models."""

import gzip
import json
import random
import string
import sys
import zipfile
from pathlib import Path

import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from transformers import OpenAIGPTConfig, OpenAIGPTLMHeadModel, OpenAIGPTTokenizer

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.training.loop import TrainingStep
from hf_gpt1_lstm.training.run_config import NAMED_RECIPES

sys.path.insert(0, str(Path(__file__).parents[2]))

from scripts.experiments import model_variants, public_files, splits, stages, zero_shot
from scripts.experiments.__main__ import main
from scripts.experiments.registry import EXPERIMENTS, SOURCES, VARIANTS
from scripts.experiments.request import ExperimentConfig

SMALL = {"max_steps": 6, "save_steps": 2, "batch_size": 8, "embedding_size": 8, "hidden_size": 8, "precision": "fp32"}
SMALL_FLAGS = [word for key, value in SMALL.items() for word in ("--set", f"{key}={value}")]


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


def save_sst(root, suffix="", seed=0):
    for name, rows in {"train": tiny.reviews(48, seed), "dev": tiny.reviews(20, 9)}.items():
        lines = ["sentence\tlabel", *(f"{row['text']}\t{int(row['label'] == 'good')}" for row in rows)]
        save(root / "glue" / "SST-2" / f"{name}.tsv{suffix}", "\n".join(lines))
    return root


def crash(*_, **__):
    raise MemoryError


def test_reproduce_resumes_every_stage_and_reports_test_metrics(tmp_path, monkeypatch, capsys):
    data, out = save_sst(tmp_path / "data", ".gz"), tmp_path / "out"

    def run(data=data):
        main(["sst-2", "--data", str(data), "--out", str(out), "--variant", "lstm", "--seed", "3", *SMALL_FLAGS])
        return capsys.readouterr().out

    update = TrainingStep.__call__
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(TrainingStep, "__call__", lambda *arguments: crash() if arguments[2] == 5 else update(*arguments))
        run()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(stages, "evaluate", crash)
        run()
    assert "Resuming from step 4." in capsys.readouterr().err
    monkeypatch.setattr(stages, "train", crash)
    printed = run()
    monkeypatch.setattr(stages, "evaluate", crash)
    assert run() == run(save_sst(tmp_path / "unzipped")) == printed
    with pytest.raises(SystemExit, match="other data or settings"):
        run(save_sst(tmp_path / "other", seed=1))

    (directory,) = out.iterdir()
    result, rows = json.loads(printed), tiny.reviews(20, 9)
    predictions = ours.predict(directory / "model", [row["text"] for row in rows])
    is_correct = [
        int(got["prediction"]) == (row["label"] == "good") for got, row in zip(predictions, rows, strict=True)
    ]
    assert result["metrics"]["accuracy"] == pytest.approx(sum(is_correct) / 20)
    assert (result["seed"], result["training"]["steps"], result["overrides"]["max_steps"]) == (3, 6, "6")
    assert result["command"].startswith("scripts/reproduce sst-2 --data DIR --variant lstm --seed 3 --set batch_size=8")
    assert (directory / "result.json").read_text() == printed

    card = ModelCard.load(directory / f"{directory.name}.md")
    tested = {item.metric_type: item.metric_value for item in card.data.eval_results if item.dataset_split == "test"}
    assert tested == pytest.approx(result["metrics"], abs=1e-4)
    assert card.text.count("## Test results") == 1
    assert (directory / card.text.split("step by step](")[1].split(")")[0]).is_file()
    assert str(tmp_path) not in printed + str(card)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["multi30"], "Did you mean 'multi30k'"),
        (["penn-treebank"], "ptb.train.txt is not in .*github.com/wojzaremba"),
        (["rte"], "RTE/train.tsv is not in"),
        (["rte", "--variant", "concat"], "applies to similarity"),
        (["wnut17", "--variant", "no-lm"], "GLUE"),
        (["sst-2", "--variant", "lstm", "--model", "gru"], "chooses the model"),
        (["sst-2", "--set", "push=me/model"], "no setting 'push'"),
        (["sst-2", "--set", "seed=1"], "--seed 1"),
        (["zero-shot-copa", "--seed", "1"], "trains nothing"),
    ],
)
def test_invalid_arguments_are_rejected_without_writing(words, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main([*words, "--data", str(save_sst(tmp_path)), "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_experiment_list_is_complete_and_consistent(capsys):
    main([])
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith(" ")}
    assert listed == {*EXPERIMENTS, *VARIANTS}
    for item in EXPERIMENTS.values():
        assert item.source in SOURCES and item.ablations.keys() <= VARIANTS.keys()
        assert item.prepare in (None, *splits.PREPARERS)
        assert (item.task is None) == (item.questions in zero_shot.READERS or item.study in stages.STUDIES)


def test_paper_recipe_applies_unless_a_model_is_named():
    assert {item.recipe for item in EXPERIMENTS.values()} <= {None, *NAMED_RECIPES}
    assert ExperimentConfig("rte").recipe == ExperimentConfig("rte", "fresh-full").recipe == "gpt1-fine-tuning"
    assert ExperimentConfig("rte", "lstm").recipe is ExperimentConfig("rte", model="gru").recipe is None


def test_distinct_configs_get_distinct_directories(tmp_path):
    for parent in "ab":
        (tmp_path / parent / "model").mkdir(parents=True)
    values = ["1", "a/b", "a-b", "../b", "x" * 300, "x" * 301, "1_b=2"]
    requests = [ExperimentConfig("mrpc", variant, seed) for variant in (None, *VARIANTS) for seed in (0, 42)]
    requests += [ExperimentConfig("mrpc", overrides={"a": value}) for value in values]
    requests += [ExperimentConfig("mrpc", overrides={"a": "1", "b": "2"})]
    requests += [ExperimentConfig("mrpc", model=str(tmp_path / parent / "model")) for parent in "ab"]
    labels = {request.label for request in requests}
    assert len(labels) == len(requests)
    assert all("/" not in label and len(label) < 200 for label in labels)


def test_find_public_files_accepts_aliases_and_rejects_ambiguity(tmp_path):
    experiment = EXPERIMENTS["zero-shot-story-cloze"]
    path = save(tmp_path / "a" / "cloze_test_test__spring2016 - cloze_test_ALL_test.csv", "one")
    save(tmp_path / "b" / "cloze_test_test__spring2016.csv.gz", "one")
    save(tmp_path / "run" / "request.json", "{}")
    save(tmp_path / "run" / "data" / "cloze_test_test__spring2016.csv", "cut")
    assert [*public_files.find_public_files(experiment, tmp_path).values()] == [path]
    save(path, "two")
    with pytest.raises(ours.InputError, match="could be"):
        public_files.find_public_files(experiment, tmp_path)


def test_tatoeba_test_texts_are_excluded_from_training(tmp_path):
    rng = random.Random(0)
    pairs = {(f"en {rng.randrange(2000)}", f"zh {rng.randrange(3000)}") for _ in range(4000)}
    path = save(tmp_path / "cmn.txt", "".join(f"{a}\t{b}\tcredit\r\n" for a, b in pairs))
    files = splits.tatoeba({"pairs": [path]}, tmp_path)
    train, test = ({tuple(line.split("\t")) for line in side.read_text().splitlines()} for (side,) in files.values())
    english, mandarin = map(set, zip(*test, strict=True))
    assert len(english) == 1000
    assert test == {pair for pair in pairs if pair[0] in english}
    assert train == {(a, b) for a, b in pairs if a not in english and b not in mandarin}


def test_flickr8k_is_truncated_to_its_first_images(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "FLICKR8K_IMAGES", {"train": 2, "valid": 1, "test": 1})
    save(tmp_path / "Flickr8k.token.txt", "train0.jpg#0\tA dog .\n")
    with zipfile.ZipFile(tmp_path / "Flickr8k_Dataset.zip", "w") as archive:
        for split in ("train", "dev", "test"):
            save(tmp_path / f"Flickr_8k.{split}Images.txt", "".join(f"{split}{n}.jpg\n" for n in range(3)))
            for number in range(3):
                archive.writestr(f"Flicker8k_Dataset/{split}{number}.jpg", "pixels")
    experiment = EXPERIMENTS["flickr8k"]
    data = splits.prepare(experiment, public_files.find_public_files(experiment, tmp_path), tmp_path / "cut")
    assert Path(data["train"]).read_text().split() == ["train0.jpg", "train1.jpg"]
    assert {path.stem for path in (tmp_path / "cut" / "images").iterdir()} == {"train0", "train1", "dev0", "test0"}


def test_zero_shot_selects_the_highest_mean_log_probability(trained, tmp_path):
    directory = str(trained("lm"))
    model, tokenizer = ours.LSTMForCausalLM.from_pretrained(directory).eval(), ours.load_tokenizer(directory)

    @torch.no_grad()
    def logprobs(option):
        ids = torch.tensor([tokenizer.bos_token_id, *tokenizer.encode(f"the {option}")])
        return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[1:]

    short, long = "soup", "soup was great"
    assert logprobs(long).mean() > logprobs(short).mean() and logprobs(long).sum() < logprobs(short).sum()
    questions = [("the", [short, long], 1), ("the", [long, short], 0), ("the", [long, short], 1)]
    assert zero_shot.accuracy(directory, [zero_shot.Question(*item) for item in questions]) == pytest.approx(2 / 3)


def test_zero_shot_readers_return_questions(tmp_path):
    item = '<item asks-for="{}" most-plausible-alternative="{}"><p>It rained.</p><a1>A.</a1><a2>B.</a2></item>'
    path = save(tmp_path / "copa.xml.gz", f"<c>{item.format('cause', 2)}{item.format('effect', 1)}</c>")
    expected = [("It rained because", ["A.", "B."], 1), ("It rained so", ["A.", "B."], 0)]
    assert zero_shot.read_copa(path) == [zero_shot.Question(*item) for item in expected]
    with pytest.raises(ours.InputError, match="not COPA's XML"):
        zero_shot.read_copa(save(path, "<c><item>"))
    header = [*(f"InputSentence{n}" for n in "1234"), *(f"RandomFifthSentenceQuiz{n}" for n in "12")]
    path = save(tmp_path / "cloze.csv", ",".join(header) + ',AnswerRightEnding\nA.,B.,C.,D.,"E, e.",F.,2\n')
    assert zero_shot.read_story_cloze(path) == [zero_shot.Question("A. B. C. D.", ["E, e.", "F."], 1)]


def test_model_variants_change_only_tokenizer_or_weights(tmp_path):
    letters = string.ascii_lowercase + string.digits + string.punctuation + "é"
    vocab = ["<unk>", *letters, *(letter + "</w>" for letter in letters), "\n</w>"]
    upstream, released = OpenAIGPTTokenizer({token: n for n, token in enumerate(vocab)}, []), str(tmp_path / "released")
    upstream.save_pretrained(released)
    model = OpenAIGPTLMHeadModel(OpenAIGPTConfig(vocab_size=len(vocab), n_embd=8, n_layer=1, n_head=1))
    model.save_pretrained(released)
    text, usual = "He doesn't.", ours.load_tokenizer(released)
    assert usual.tokenize(text) != upstream.tokenize(text)

    for change, rules, same_weights in ("stock-tokenizer", upstream, True), ("random-weights", usual, False):
        copy = model_variants.create_model_variant(change, tmp_path, 0, released)
        embeddings = ours.GPT1ForCausalLM.from_pretrained(copy).get_input_embeddings().weight
        assert torch.equal(embeddings, model.get_input_embeddings().weight) == same_weights
        run = ours.train("classification", tiny.reviews(), tmp_path / change, model=copy, max_steps=1)
        assert ours.load_tokenizer(run.out).tokenize(text) == rules.tokenize(text)
