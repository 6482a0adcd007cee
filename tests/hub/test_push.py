"""Publishing, with the real client and a mock server."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import peft
import pytest
import tiny
import tiny_images
import torch
import transformers
from huggingface_hub import ModelCard, constants, save_torch_state_dict
from mock_hub import READ_TOKEN, TOKEN, Handler, Repository, hub  # noqa: F401
from safetensors.torch import load, load_file

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.cli.main import main
from hf_gpt1_lstm.training.loop import TrainingStep
from hf_gpt1_lstm.training.run import push_after_training

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
TEXTS = ["the soup was dull", "the film was great"]
pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=")  # the client's own call to httpx


@pytest.fixture
def server(request):
    return request.getfixturevalue("hub")


@pytest.fixture
def model_directory(trained, tmp_path):
    return Path(shutil.copytree(trained("classification"), tmp_path / "my run"))


def run_command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["gpt1-lstm", *map(str, arguments)])
    with pytest.raises(SystemExit) as exception_info:
        main()
    return exception_info.value.code


def list_data_files(repo):
    return {name for name in repo.files if not name.endswith(".py")}


def assert_not_uploaded(server, *secrets):
    sent = [body for _, body in server.received] + [d for repo in server.repos.values() for d in repo.files.values()]
    assert not [secret for secret in secrets for data in sent if str(secret).encode() in data]


def test_push_uploads_only_model_files_in_one_private_commit(server, model_directory, tmp_path):
    (model_directory / "checkpoints").mkdir()
    for name in ("train.py", "rows.csv", ".env", "optimizer.pt", "training.safetensors", "checkpoints/config.json"):
        (model_directory / name).write_text("my secret")
    shutil.copytree(FORMAT_1 / "lm-lstm", model_directory / "snapshots" / "step-0")
    (model_directory / "modeling_heads.py").write_text("my secret")  # one of our own files' names
    assert ours.push(model_directory, "reviews") == f"{server.url}/ada/reviews"
    repo = server.repos["ada/reviews"]
    assert (repo.private, repo.commits) == (True, 1)
    assert list_data_files(repo) == {
        *("README.md", "loss.png", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    }
    assert_not_uploaded(server, "my secret", tmp_path.parent, "my run", TOKEN, tiny.reviews()[0]["text"])
    assert ours.predict("ada/reviews", TEXTS) == ours.predict(model_directory, TEXTS)
    exec(repo.files["README.md"].decode().split("```python")[1].split("```")[0], {})  # it names the repository
    ours.push(model_directory, "ada/reviews")
    assert repo.commits == 1


def test_push_deletes_stale_model_files_and_keeps_others(server, model_directory):
    stale = ["model.safetensors.index.json", "model-00001-of-00002.safetensors", "adapter_config.json"]
    stale += ["adapter_model.safetensors", "added_tokens.json", "processor_config.json"]
    kept = [".gitattributes", "LICENSE", "onnx/config.json", "pytorch_model.bin"]
    repo = server.repos["ada/m"] = Repository(files=dict.fromkeys(stale + kept, b"old"))
    repo.files["config.json"] = (FORMAT_1 / "lm-lstm/config.json").read_bytes()
    ours.push(FORMAT_1 / "lm-gpt1", "ada/m")
    ours.push(model_directory, "ada/m")
    assert repo.commits == 2 and {*kept} < {*repo.files} and not {*stale, "generation_config.json"} & {*repo.files}
    assert ours.predict("ada/m", TEXTS) == ours.predict(model_directory, TEXTS)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": b'{"model_type": "bert"}', "model.safetensors": b"bert"}, "model_type='bert'"),
        ({"config.json": b"[1]"}, "holds another model"),
        ({"adapter_config.json": b"{}"}, "edited or added in ada/m: adapter_config.json"),
        ({"modeling_lstm.py": b"# custom"}, "edited or added in ada/m: modeling_lstm.py"),
    ],
)
def test_push_rejects_repository_of_another_model(server, model_directory, tmp_path, files, message):
    repo = server.repos["ada/m"] = Repository(files=dict(files))
    with pytest.raises(ours.InputError, match=message):
        ours.push(model_directory, "ada/m")
    assert repo.files == files
    if "config.json" in files:
        with pytest.raises(ours.InputError, match="Training has not started"):
            tiny.train("lm", tmp_path / "run", push="ada/m")


def test_push_replaces_model_that_push_to_hub_updated(server, model_directory):
    ours.push(model_directory, "ada/m")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("ada/m")
    torch.nn.init.zeros_(model.score.weight)
    model.push_to_hub("ada/m")
    ours.push(model_directory, "ada/m")
    assert ours.predict("ada/m", TEXTS) == ours.predict(model_directory, TEXTS)


def test_push_to_public_repository_requires_public_flag(server, model_directory, monkeypatch, capsys, caplog):
    assert not run_command(monkeypatch, "push", model_directory, "ada/open", "--public", "--json")
    assert json.loads(capsys.readouterr().out) == {"url": f"{server.url}/ada/open"}
    assert not server.repos["ada/open"].private
    assert "is public" in run_command(monkeypatch, "push", FORMAT_1 / "lm-lstm", "ada/open")
    assert server.repos["ada/open"].commits == 1
    server.repos["ada/closed"] = Repository()
    ours.push(model_directory, "ada/closed", public=True)
    assert server.repos["ada/closed"].private and "stays so" in caplog.text


@pytest.mark.parametrize(
    ("token", "repo_id", "message"),
    [
        (None, "ada/m", "hf auth login"),
        (TOKEN, "https://example/ada/m", "not a repository id"),
        (TOKEN, "grace/m", "may not create a repository for grace"),
        (READ_TOKEN, "m", "role 'read'"),
        (TOKEN, "open", "is public"),
        ("hf_expired", "ada/m", "refused.*401"),
        (READ_TOKEN, "ada/old", "refused.*only read"),
    ],
)
def test_train_rejects_unauthorized_push_before_training(server, monkeypatch, tmp_path, token, repo_id, message):
    server.repos |= {"ada/old": Repository(), "ada/open": Repository(private=False)}
    monkeypatch.setenv("HF_TOKEN", token or "")
    with pytest.raises(ours.InputError, match=message) as exception_info:
        ours.train("lm", tmp_path / "missing.txt", tmp_path / "run", push=repo_id)
    assert not (tmp_path / "run").exists() and "hf_" not in str(exception_info.value)
    assert str(exception_info.value).endswith("Training has not started.")


@pytest.mark.parametrize(
    ("token", "repo_id", "message"), [("", "ada/m", "hf auth login"), (TOKEN, "a/b/c", "not a repo")]
)
def test_train_rejects_invalid_repo_id_or_token_without_request(server, monkeypatch, tmp_path, token, repo_id, message):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(ours.InputError, match=message):
        ours.train("lm", tmp_path / "missing.txt", tmp_path / "run", push=repo_id)
    assert not server.received


@pytest.mark.parametrize(
    "change", [{"train": "missing.csv"}, {"train": [("a", "same"), ("b", "same")]}, {"valid": [("a", "new label")]}]
)
def test_rejected_run_creates_no_repository(server, tmp_path, change):
    with pytest.raises(ours.InputError, match=r"missing\.csv|label"):
        ours.train("classification", out=tmp_path, model="lstm", push="ada/m", **{"train": tiny.reviews()} | change)
    assert not server.repos


@pytest.mark.parametrize("fault", ["drop", "empty", 503])
def test_push_can_be_retried_after_any_failed_request(server, model_directory, fault):
    steps = ["/repos/create", "/validate-yaml", "/preupload", "/objects/batch", "/commit"]
    for step in steps if fault == "empty" else ["/blobs/", *steps]:  # an empty reply to a blob is valid
        server.faults = {step: fault}
        with pytest.raises(ours.InputError, match=r"did not finish \(.+\).*push again"):
            ours.push(model_directory, "ada/m")
        assert not server.repos
    server.faults = {}
    ours.push(model_directory, "ada/m")
    assert server.repos["ada/m"].commits == 1 and ours.predict("ada/m", TEXTS) == ours.predict(model_directory, TEXTS)


@pytest.mark.parametrize("fault", [404, 501, "drop"])
def test_push_works_without_optional_endpoints(server, model_directory, monkeypatch, fault):
    """This server has no auth-check, and no model info before the first commit."""
    server.faults, info = {"/auth-check": fault}, Handler.info
    monkeypatch.setattr(Handler, "info", lambda self, repo: info(self, repo) if repo.files else self.send({}, 404))
    ours.push(model_directory, "ada/m")
    assert server.repos["ada/m"].private and ours.predict("ada/m", TEXTS) == ours.predict(model_directory, TEXTS)


def test_push_reports_permanent_errors(server, model_directory):
    server.faults = {"/commit": 402}
    with pytest.raises(ours.InputError, match=r"refused.*402.*Correct that first"):
        ours.push(model_directory, "ada/m")
    (model_directory / "README.md").write_text("---\nbase_model: my own\n---\n")
    with pytest.raises(ours.InputError, match=r"refused.*README\.md.*base_model.*Correct that first"):
        ours.push(model_directory, "ada/m")
    (model_directory / "README.md").write_bytes("Un café.".encode("cp1252"))
    with pytest.raises(ours.InputError, match=r"README\.md of .* UTF-8"):
        ours.push(model_directory, "ada/new")
    assert "ada/new" not in server.repos


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_push_accepts_backbone_without_head(server, tmp_path, family):
    source = FORMAT_1 / f"lm-{family}"
    model, tokenizer = transformers.AutoModel.from_pretrained(source), ours.load_tokenizer(source)
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    ours.push(tmp_path, "ada/saved")
    ours.push(model, "ada/loaded", tokenizer=tokenizer)
    for name in ("ada/saved", "ada/loaded"):
        pushed = transformers.AutoModel.from_pretrained(name)
        assert pushed.config.architectures == [type(model).__name__]
        torch.testing.assert_close(pushed.state_dict(), model.state_dict())
        exec(server.repos[name].files["README.md"].decode().split("```python")[1].split("```")[0], {})


@pytest.mark.parametrize(("family", "head_key"), [("gpt1", "pooler.mean"), ("lstm", "lm_head.bias")])
def test_push_keeps_every_tensor_of_initial_checkpoint(server, tmp_path, family, head_key):
    source = FORMAT_1 / f"lm-{family}"
    directory = ours.create_checkpoint("classification", tmp_path / "start", source, tiny.reviews(8))
    expected = load_file(directory / "model.safetensors")
    assert head_key in expected
    if family == "lstm":
        (directory / "model.safetensors").rename(tmp_path / "unsharded.safetensors")
        save_torch_state_dict(dict(expected), directory, max_shard_size=500)
        assert (directory / "model.safetensors.index.json").exists()
    ours.push(directory, "ada/start")
    torch.testing.assert_close(load(server.repos["ada/start"].files["model.safetensors"]), expected, rtol=0, atol=0)
    assert transformers.AutoModelForSequenceClassification.from_pretrained("ada/start", num_labels=3).has_new_head


def test_copied_card_names_new_repository(server, model_directory):
    ours.push(model_directory, "ada/first")
    ours.push("ada/first", "ada/second")
    card = server.repos["ada/second"].files["README.md"].decode()
    assert 'name = "ada/second"' in card and "ada/first" not in card


def test_failed_push_after_training_prints_retry_command(server, monkeypatch, tmp_path):
    (text := tmp_path / "text.txt").write_text("\n".join(tiny.task_rows("lm")))
    train = ["train", "lm", "--train", text, "--out", tmp_path / "a b", "--set", "max_steps=1"]
    train += ["--set", "hidden_size=8", "--set", "embedding_size=8"]
    assert "Add --push" in run_command(monkeypatch, *train, "--public")
    server.faults = {"/commit": "drop"}
    message = run_command(monkeypatch, *train, "--push", "ada/m", "--public")
    server.faults = {}
    assert not run_command(monkeypatch, *shlex.split(message.split("run: gpt1-lstm ")[1]))
    assert not server.repos["ada/m"].private and "model.safetensors" in server.repos["ada/m"].files


def test_train_prints_metrics_when_push_fails(server, monkeypatch, capsys, tmp_path):
    (text := tmp_path / "text.txt").write_text("\n".join(tiny.task_rows("lm")))
    train = ["train", "lm", "--train", text, "--out", tmp_path / "run", "--set", "max_steps=1"]
    train += ["--set", "hidden_size=8", "--set", "embedding_size=8"]
    server.faults = {"/commit": "drop"}
    assert "did not finish" in run_command(monkeypatch, *train, "--push", "ada/m", "--json")
    expected = json.loads((tmp_path / "run/run.json").read_bytes())["result"]["metrics"]
    assert json.loads(capsys.readouterr().out) == expected


def test_train_pushes_from_the_main_process_only(server, monkeypatch, tmp_path):
    run = tiny.train("lm", tmp_path, max_steps=1, push="ada/m")
    assert ours.score("ada/m", None, TEXTS) == ours.score(run, None, TEXTS)
    server.received.clear()
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("RANK", "1")
    with push_after_training(tmp_path, "ada/other", False):
        pass
    assert not server.received


@pytest.mark.parametrize("name", ["captioning-resnet", "translation-lstm", "summarization-gpt1"])
def test_push_adds_code_and_card_to_format_1_model(server, name):
    ours.push(FORMAT_1 / name, "ada/m")
    files = server.repos["ada/m"].files
    configs = [json.loads(files[file]) for file in ("config.json", "processor_config.json") if file in files]
    assert {f"{item.split('.')[0]}.py" for config in configs for item in config["auto_map"].values()} < {*files}
    assert "hf-gpt1-lstm" in ModelCard(files["README.md"].decode()).data.tags
    rows = [tiny_images.image("red")] if name.startswith("captioning") else TEXTS
    pushed, stored = ([row["prediction"] for row in ours.predict(model, rows)] for model in ("ada/m", FORMAT_1 / name))
    assert pushed == stored
    assert_not_uploaded(server, FORMAT_1.parent)


def test_push_without_card_keeps_remote_card(server, model_directory):
    repo = server.repos["ada/m"] = Repository(files={"README.md": b"Written on the Hub."})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_directory)
    with pytest.raises(ours.InputError, match="tokenizer="):
        ours.push(model, "ada/m")
    ours.push(model, "ada/m", tokenizer=ours.load_tokenizer(model_directory))
    assert repo.files["README.md"] == b"Written on the Hub." and "tokenizer.json" in repo.files


def test_push_accepts_merged_lora_and_rejects_unmerged_adapters(server, tmp_path):
    base_model = FORMAT_1 / "lm-gpt1"
    run = ours.train(
        "classification", tiny.reviews(), tmp_path / "a", model=base_model, lora_rank=2, max_steps=2, push="m"
    )
    assert ours.predict("ada/m", TEXTS) == ours.predict(run, TEXTS)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.out)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["c_attn"], task_type="SEQ_CLS"))
    with pytest.raises(ours.InputError, match="merge_and_unload"):
        ours.push(adapted, "ada/n", tokenizer=ours.load_tokenizer(run.out))


def test_push_reports_corrupt_weights_and_ignored_files(server, model_directory):
    server.repos["ada/m"] = Repository(files={".gitignore": b"model.safetensors"})
    with pytest.raises(ours.InputError, match=r"excluded model\.safetensors"):
        ours.push(model_directory, "ada/m")
    server.received.clear()
    (model_directory / "model.safetensors").write_bytes((model_directory / "model.safetensors").read_bytes()[:-4])
    with pytest.raises(ours.InputError, match="cannot be read"):
        ours.push(model_directory, "ada/new")
    assert not server.received


def test_upstream_push_methods_publish_loadable_repositories(server, model_directory, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_directory)
    tokenizer, expected = ours.load_tokenizer(model_directory), ours.predict(model_directory, TEXTS)
    code = {file.name for file in model_directory.glob("*.py")}
    model.push_to_hub("ada/alone")
    with pytest.raises(ours.InputError, match="same method of the tokenizer"):
        ours.predict("ada/alone", TEXTS)
    tokenizer.push_to_hub("ada/alone")
    model.save_pretrained(model_directory, push_to_hub=True, repo_id="ada/saved")
    tokenizer.push_to_hub("ada/saved")
    arguments = transformers.TrainingArguments(tmp_path / "out", hub_model_id="ada/trainer", use_cpu=True)
    trainer = transformers.Trainer(model, arguments, processing_class=tokenizer)
    trainer.push_to_hub()
    for name in ("ada/alone", "ada/saved", "ada/trainer"):
        files = server.repos[name].files
        assert code and code < {*files} and "hf-gpt1-lstm" in ModelCard(files["README.md"].decode()).data.tags
        assert ours.predict(name, TEXTS) == expected
        ours.push(FORMAT_1 / "lm-gpt1", name, public=True)
        assert ours.score(name, None, TEXTS) == ours.score(FORMAT_1 / "lm-gpt1", None, TEXTS)

    # Trainer names the model's first directory in its card once it is deleted, and pickles its arguments.
    shutil.rmtree(model_directory)
    trainer.create_model_card()
    assert str(model_directory) in (tmp_path / "out" / "README.md").read_text()
    torch.save({}, tmp_path / "out" / "optimizer.pt")
    server.received.clear()
    server.repos.clear()
    ours.push(tmp_path / "out", "ada/ours")
    files = server.repos["ada/ours"]
    assert list_data_files(files) == {
        *("README.md", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    }
    assert_not_uploaded(server, tmp_path.parent)
    assert ours.predict("ada/ours", TEXTS) == expected


def test_unreachable_hub_uses_cache_without_retries(server, model_directory):
    ours.push(model_directory, "ada/m")
    expected = ours.predict("ada/m", TEXTS)
    server.shutdown()
    server.server_close()
    with pytest.raises(ours.InputError, match=r"neither a directory.*cannot be reached"):
        ours.predict("ada/mistyped", TEXTS)
    assert not server.waits
    shutil.rmtree(next(Path(constants.HF_HUB_CACHE).glob("*/.no_exist")))  # as if another program had filled the cache
    assert ours.predict("ada/m", TEXTS) == expected
    assert not server.waits


def test_push_keeps_card_and_plot_edited_on_hub(server, model_directory):
    ours.push(model_directory, "ada/m")
    files, card = server.repos["ada/m"].files, model_directory / "README.md"
    card.write_text(card.read_text() + "Second version.")
    ours.push(model_directory, "ada/m")
    assert files["README.md"].endswith(b"Second version.")
    edited = {"README.md": files["README.md"] + b" Edited.", "loss.png": b"edited", "vocab.json": b"{}", "app.py": b""}
    files |= edited
    for _ in range(2):
        ours.push(model_directory, "ada/m")
    assert edited.items() < files.items() and "README.2.md" not in files
    assert (
        b"](loss.1.png)" in files["README.1.md"] and files["loss.1.png"] == (model_directory / "loss.png").read_bytes()
    )


def test_push_rejects_files_edited_on_hub(server, model_directory):
    ours.push(model_directory, "ada/m")
    repo = server.repos["ada/m"]
    pushed = repo.files
    edits = dict.fromkeys(["modeling_heads.py", "model.safetensors", "tokenizer.json", "added_tokens.json"], b"edited")
    for name, content in (edits | {"config.json": pushed["config.json"].replace(b'"good"', b'"positive"')}).items():
        repo.files = pushed | {name: content}
        with pytest.raises(ours.InputError, match=f"edited or added in ada/m: {name}. Rename"):
            ours.push(model_directory, "ada/m")
        assert repo.files == pushed | {name: content}
    # Release 0.2.0 pushed other code, and no digests.
    repo.files = pushed | {
        "config.json": (model_directory / "config.json").read_bytes(),
        "modeling_lstm.py": b"# 0.2.0",
    }
    ours.push(model_directory, "ada/m")
    assert repo.files == pushed


def test_unknown_visibility_requires_public_flag(server, model_directory, monkeypatch):
    repo = server.repos["ada/m"] = Repository(private=False, files={"README.md": b"mine"})
    monkeypatch.setattr(Handler, "info", lambda self, _: self.send({}, 404))
    with pytest.raises(ours.InputError, match="may be public"):
        ours.push(model_directory, "ada/m")
    assert not repo.commits and not server.blobs
    ours.push(model_directory, "ada/m", public=True)
    assert repo.commits == 1 and repo.files["README.md"] == b"mine"


def test_interrupted_run_creates_no_repository(server, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(TrainingStep, "__call__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tiny.train("lm", tmp_path, max_steps=1, push="ada/m")
    assert not server.repos


@pytest.mark.parametrize("name", ["./a/b", "/a/b", "~/missing", "a/b/c", "runs/b", "model", "a\\b", Path("a/b")])
def test_missing_path_is_not_sent_to_hub(server, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    for action in (ours.load_model, ours.load_tokenizer, lambda name: ours.train("lm", TEXTS, "out", model=name)):
        with pytest.raises(ours.InputError, match="is not a directory"):
            action(name)
    assert not server.received


def test_pickled_model_is_not_sent_for_conversion(server, model_directory, monkeypatch):
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(transformers.modeling_utils, "auto_conversion", lambda *_, **__: pytest.fail("converted"))
    server.repos["ada/m"] = Repository(
        files={"config.json": (model_directory / "config.json").read_bytes(), "pytorch_model.bin": b"pickle"}
    )
    with pytest.raises(ours.InputError, match="only safetensors"):
        ours.load_model("ada/m")


@pytest.mark.parametrize("name", ["lm-gpt1", "translation-lstm", "captioning-resnet"])
def test_push_uses_tokenizer_of_load_model(server, name):
    ours.push(model := ours.load_model(FORMAT_1 / name), "ada/m")
    assert ours.load_tokenizer("ada/m").get_vocab() == ours.load_tokenizer(FORMAT_1 / name).get_vocab()
    model.config.vocab_size += 1
    with pytest.raises(ours.InputError, match="tokenizer="):
        ours.push(model, "ada/m")
