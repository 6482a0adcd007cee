"""Timeouts, retries, error messages and revisions, with the real client and a mock server."""

import json
import time
from email.utils import formatdate
from pathlib import Path

import pytest
import tiny
import transformers
from huggingface_hub import constants, get_session
from mock_hub import READ_TOKEN, Handler, Repository, build_rate_limit, hub  # noqa: F401
from typer.testing import CliRunner

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.cli.main import app
from hf_gpt1_lstm.hub.card_metadata import remove_local_base_models, split_card
from hf_gpt1_lstm.utils import hub_requests

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
LSTM, GPT1, TEXTS = FORMAT_1 / "lm-lstm", FORMAT_1 / "lm-gpt1", ["the soup was dull"]
pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=")  # the client's own call to httpx


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def server(request):
    """ada/lm is an LSTM on main, and a GPT-1 at two other revisions."""
    server, revisions = request.getfixturevalue("hub"), dict.fromkeys(["v1", "refs/pr/2"], read_files(GPT1))
    server.repos["ada/lm"] = Repository(files=read_files(LSTM), revisions=revisions)
    return server


@pytest.fixture
def short_timeouts(monkeypatch):
    for name in ("TIMEOUT_SECONDS", "UPLOAD_TIMEOUT_SECONDS"):
        monkeypatch.setattr(hub_requests, name, 0.3)


def test_stalled_hub_times_out_and_cache_is_read(server, request, caplog):
    expected = ours.score("ada/lm", None, TEXTS)
    request.getfixturevalue("short_timeouts")
    server.faults = {"/": "stall"}
    for revision in (None, server.repos["ada/lm"].sha):
        server.received.clear()
        assert ours.score("ada/lm", None, TEXTS, revision=revision) == expected
        assert len(server.received) == 1 and "Reading the cached copy" in caplog.text
    for action in (lambda: ours.load_model("ada/lm", revision="v1"), lambda: ours.push(LSTM, "ada/new")):
        with pytest.raises(ours.InputError, match="ReadTimeout"):
            action()
    assert not server.waits and "send" not in vars(get_session())


def test_every_request_has_a_timeout(server, monkeypatch):
    transport, timeouts = type(get_session()._transport), []
    handle_request = transport.handle_request

    def record_timeout(self, request):
        timeouts.extend(request.extensions["timeout"].values())
        return handle_request(self, request)

    monkeypatch.setattr(transport, "handle_request", record_timeout)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**10)  # it would overflow a socket's timeout
    ours.push("ada/lm", "ada/copy", space="ada/demo")
    assert len(timeouts) == 4 * len(server.received) and all(0 < timeout <= 300 for timeout in timeouts)


@pytest.mark.parametrize(
    ("faults", "expected_waits"),
    [([build_rate_limit(40)], [41]), ([(503, {"Retry-After": "7"}), 502, "drop"], [8, 2, 4]), ([429], [1])],
)
def test_transient_errors_are_retried_after_the_reset_time(server, faults, expected_waits):
    steps = ["/api/models/ada/lm", "/model.safetensors", "/validate-yaml", "/repos/create", "/commit/"]
    server.faults = {step: list(faults) for step in steps}
    ours.push("ada/lm", "ada/copy")
    assert server.waits == expected_waits * len(steps) and server.repos["ada/copy"].commits == 1


@pytest.mark.parametrize(
    ("fault", "expected_waits", "message"),
    [
        (build_rate_limit(3600), [], "429.*again in 3600 seconds"),
        (build_rate_limit(40), [41, 41], "again in 40 seconds"),
        ((503, {"Retry-After": formatdate(time.time() + 90_000, usegmt=True)}), [], r"again in \d{5} seconds"),
        ((500, {"X-Error-Message": "Database is down"}), [1, 2, 4, 8], "500: Database is down"),
    ],
)
@pytest.mark.parametrize("path", ["/api/models/ada/lm", "/generation_config.json"])
def test_retries_are_bounded(server, path, fault, expected_waits, message):
    """transformers would take a failed request for an optional file as its absence."""
    server.faults = {path: fault}
    with pytest.raises(ours.InputError, match=message):
        ours.load_model("ada/lm")
    assert server.waits == expected_waits


@pytest.mark.parametrize(
    ("token", "name", "message"),
    [
        ("", "ada/lm", "401: Invalid username or password.*private, run `hf auth login`"),
        ("hf_expired", "ada/lm", "401: Invalid credentials.*hf auth login"),
        (READ_TOKEN, "ada/missing", "404: Repository not found.*Check the name"),
        (READ_TOKEN, "ada/lm#v9", "Invalid rev id: v9.*no branch, tag or commit 'v9'"),
        ("", "ada/gated", "401: Access.*Please log in.*Request access at http.*/ada/gated.*hf auth login"),
        (READ_TOKEN, "ada/gated", "403: .*not in the authorized list.*Request access at"),
    ],
)
def test_errors_keep_server_message_and_advice(server, monkeypatch, token, name, message):
    server.repos["ada/gated"] = Repository(False, read_files(LSTM), gated=True)
    monkeypatch.setenv("HF_TOKEN", token)
    for load in (ours.load_model, ours.load_tokenizer):
        with pytest.raises(ours.InputError, match=message):
            load(name)
    assert not server.waits


@pytest.mark.parametrize("status_code", [401, 403, 404])
def test_refused_xet_token_is_reported(server, monkeypatch, status_code):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    server.faults = {"/xet-write-token/": (status_code, {"X-Error-Message": "Xet is not enabled for ada"})}
    with pytest.raises(ours.InputError, match=f"refused.*{status_code}: Xet is not enabled for ada"):
        ours.push(LSTM, "ada/new")
    assert "ada/new" not in server.repos


def test_failed_xet_transfer_leaves_no_repository(server, monkeypatch):
    """The mock grants the token, and has no storage service."""
    for name, value in {"HF_HUB_DISABLE_XET": False, "HF_HUB_DISABLE_TELEMETRY": True}.items():
        monkeypatch.setattr(constants, name, value)
    server.faults = {"/xet/": 404}
    with pytest.raises(ours.InputError, match="did not finish"):
        ours.push(LSTM, "ada/new")
    assert "ada/new" not in server.repos and any(path.startswith("/xet/") for path, _ in server.received)


def test_commands_accept_revision(server, tmp_path):
    repo = server.repos["ada/lm"]
    repo.files, repo.revisions["labels"] = {}, read_files(FORMAT_1 / "classification-lstm")
    for revision, command, *arguments in [
        ("labels", "predict", "--text", "dull"),
        ("v1", "score", "--text", "dull"),
        ("v1", "generate", "the", "--max-new-tokens", "1"),
        ("v1", "export", str(tmp_path), "--format", "openai-gpt"),
        ("v1", "push", "copy", "--space", "demo", "--json"),
    ]:
        server.received.clear()
        result = CliRunner().invoke(
            app, [command, "ada/lm", *arguments, "--revision", revision], catch_exceptions=False
        )
        assert result.exit_code == 0 and sum("/ada/lm/revision/" in path for path, _ in server.received) == 1
    assert json.loads(result.stdout) == {"url": f"{server.url}/ada/copy", "space_url": f"{server.url}/spaces/ada/demo"}


def test_one_load_reads_one_commit(server, monkeypatch):
    repo, send_file = server.repos["ada/lm"], Handler.send_file
    commit = repo.sha

    def update_main_and_send_file(self, repo, name):
        repo.files = read_files(GPT1)
        return send_file(self, repo, name)

    monkeypatch.setattr(Handler, "send_file", update_main_and_send_file)
    assert ours.score("ada/lm", None, TEXTS) == ours.score(LSTM, None, TEXTS)
    assert [path for path, _ in server.received if commit not in path] == ["/api/models/ada/lm"]
    assert ours.score("ada/lm", None, TEXTS) == ours.score(GPT1, None, TEXTS)


def test_revision_selects_the_model(server, tmp_path, monkeypatch):
    server.repos["ada/lm"].files = {}
    expected = ours.score(GPT1, None, TEXTS)
    for revision in ("v1", "refs/pr/2", server.repos["ada/lm"].resolve("v1")[0]):
        assert ours.score("ada/lm", None, TEXTS, revision=revision) == expected
    assert (
        ours.score(transformers.AutoModelForCausalLM.from_pretrained("ada/lm", revision="v1"), None, TEXTS) == expected
    )
    assert ours.generate("ada/lm", "the", revision="v1") == ours.generate(GPT1, "the")
    assert ours.evaluate("ada/lm", TEXTS, revision="v1") == ours.evaluate(GPT1, TEXTS)
    assert (
        ours.score(ours.export("ada/lm", tmp_path / "a", format="openai-gpt", revision="v1").path, None, TEXTS)
        == expected
    )
    run = ours.train("lm", tiny.task_rows("lm"), tmp_path / "run", model="ada/lm", revision="v1", max_steps=1, push="b")
    record = json.loads((run.out / "run.json").read_bytes())
    assert (record["model"], record["revision"]) == ("ada/lm", "v1")
    assert split_card(server.repos["ada/b"].files["README.md"].decode())[0]["base_model"] == "ada/lm"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ours.score("ada/lm#refs/pr/2", None, TEXTS) == expected


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [(LSTM, "v1", "applies to a Hub id"), ("ada/lm#v2", "v1", "already names"), ("ada/lm", "", "not the name")],
)
def test_unusable_revision_is_rejected(server, name, revision, message):
    with pytest.raises(ours.InputError, match=message):
        ours.score(name, None, TEXTS, revision=revision)
    assert not server.received


def test_card_is_validated_before_repository_is_created(server, tmp_path):
    for name, content in read_files(LSTM).items():
        (tmp_path / name).write_bytes(content)
    for metadata in ("base_model: my own", "tags: [unclosed", "- a list"):
        (tmp_path / "README.md").write_text(f"---\n{metadata}\n---\n")
        with pytest.raises(ours.InputError, match=r"metadata of README\.md"):
            ours.push(tmp_path, "ada/new")
    assert {path for path, _ in server.received} == {"/api/validate-yaml"}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *((value, None) for value in ("", "''", "[]", "./runs/lm", "/home/ada/lm", "C:\\ada\\lm", "runs/lm", "runs")),
        ("\n- /home/ada/lm\n- grace/base\n- ''", ["grace/base"]),
        ("grace/base", "grace/base"),
    ],
)
def test_local_base_models_are_removed(tmp_path, monkeypatch, value, expected):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    tags = "tags:\n- base_model:adapter:/home/ada/lm\n- lora"
    card = remove_local_base_models(f"---\nbase_model: {value}\n{tags}\n---\nTuned from /home/ada/lm.\n")
    assert split_card(card) == ({"tags": ["lora"]} | ({"base_model": expected} if expected else {}), "Tuned from lm.\n")


def test_trainer_pushes_model_with_base_on_hub(server, tmp_path):
    server.repos["ada/lm"].files["README.md"] = b"---\nlicense: mit\n---\n"
    model = transformers.AutoModelForCausalLM.from_pretrained("ada/lm")
    arguments = transformers.TrainingArguments(tmp_path, hub_model_id="ada/tuned", use_cpu=True)
    transformers.Trainer(model, arguments, processing_class=ours.load_tokenizer("ada/lm")).push_to_hub()
    metadata, _ = split_card(server.repos["ada/tuned"].files["README.md"].decode())
    assert (metadata["base_model"], metadata["license"]) == ("ada/lm", "mit")
