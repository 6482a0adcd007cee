"""`push(..., space=...)`."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from huggingface_hub.utils import httpx
from mock_hub import READ_TOKEN, TOKEN, Repository, hub  # noqa: F401

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.hub.card_metadata import split_card

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
CLASSIFIER, TEXT = FORMAT_1 / "classification-lstm", "the soup was dull"
pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=")  # the client's own call to httpx
# Runs app.py as a Space does, and fails if it imports the installed package instead of the uploaded one.
LAUNCHER = """
import os, runpy, hf_gpt1_lstm
assert os.path.samefile(hf_gpt1_lstm.__path__[0], "hf_gpt1_lstm")
runpy.run_path("app.py", run_name="__main__")
"""


@pytest.fixture
def server(request):
    return request.getfixturevalue("hub")


def wait_until_serving(client, process):
    deadline = time.monotonic() + 180
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            return client.get("/config").json()
        time.sleep(0.2)
    raise AssertionError("app.py did not start.")


def test_uploaded_space_runs_the_pushed_model_in_a_clean_directory(server, tmp_path, caplog):
    ours.push(CLASSIFIER, "reviews", space="demo")
    space = server.spaces["ada/demo"]
    assert space.private and f"HF_TOKEN at {server.url}/spaces/ada/demo/settings" in caplog.text
    assert not any(TOKEN.encode() in body for _, body in server.received)
    metadata, _ = split_card(space.files["README.md"].decode())
    assert (metadata["sdk"], metadata["python_version"], metadata["models"]) == ("gradio", "3.14", ["ada/reviews"])
    requirements = space.files["requirements.txt"].decode()
    assert "gpt1" not in requirements and "extra" not in requirements and "\ntransformers" in requirements
    ours.push(FORMAT_1 / "lm-lstm", "reviews")  # the Space stays at its commit

    for name, content in space.files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = os.environ | {"PYTHONPATH": "", "HF_TOKEN": READ_TOKEN, "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment |= {"GRADIO_SERVER_NAME": "127.0.0.1", "GRADIO_SERVER_PORT": str(port), "GRADIO_ANALYTICS_ENABLED": "0"}
    with (
        subprocess.Popen([sys.executable, "-c", LAUNCHER], cwd=tmp_path, env=environment) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        try:
            event = next(event for event in wait_until_serving(client, process)["dependencies"] if event["backend_fn"])
            request = {"data": [TEXT], "fn_index": event["id"], "session_hash": "test"}
            client.post("/gradio_api/queue/join", json=request).raise_for_status()
            events = client.get("/gradio_api/queue/data", params={"session_hash": "test"}).text
        finally:
            process.kill()
    [expected] = ours.predict(CLASSIFIER, [TEXT])
    assert f"{max(expected['probabilities'].values()):.1%}" in events and '"success":true' in events


def test_second_push_keeps_edits_and_deletes_stale_files(server):
    ours.push(CLASSIFIER, "ada/m", space="ada/demo", public=True)
    space = server.spaces["ada/demo"]
    assert not space.private
    with pytest.raises(ours.InputError, match="ada/demo exists and is public"):
        ours.push(CLASSIFIER, "ada/other", space="ada/demo")
    digests = json.loads(space.files["pushed_digests.json"])
    digests["old.py"], space.files["old.py"] = digests["app.py"], space.files["app.py"]
    space.files |= {"pushed_digests.json": json.dumps(digests).encode(), "requirements.txt": b"edited"}
    space.files["README.md"] += b"Edited."
    ours.push(FORMAT_1 / "lm-lstm", "ada/m", space="ada/demo", public=True)
    assert server.repos["ada/m"].sha.encode() in space.files["app.py"] and "old.py" not in space.files
    assert space.files["README.md"].endswith(b"Edited.") and space.files["requirements.txt"] == b"edited"
    assert "ada/other" not in server.repos


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"app.py": b"mine"}, "edited or added in ada/demo: app.py"),
        ({"README.md": b"---\nsdk: docker\n---\n"}, "another app"),
    ],
)
def test_another_app_is_rejected_before_the_model_is_pushed(server, files, message):
    server.spaces["ada/demo"] = Repository(files=dict(files))
    with pytest.raises(ours.InputError, match=message):
        ours.push(CLASSIFIER, "ada/m", space="ada/demo")
    assert not server.repos and server.spaces["ada/demo"].files == files


def test_failed_upload_leaves_no_space(server):
    server.faults = {"/spaces/ada/demo/commit": 402}
    with pytest.raises(ours.InputError, match=r"The model is at .*ada/m, but the Space was not published.*402"):
        ours.push(CLASSIFIER, "ada/m", space="ada/demo")
    assert not server.spaces and server.repos["ada/m"].commits == 1
