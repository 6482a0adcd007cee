"""The page, in headless Chromium, and what its server refuses."""

import io
import os
import re
import shutil
import socket
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from threading import Event

import httpx
import numpy as np
import pytest
import tiny_images
import torch
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from transformers import AutoModelForSequenceClassification

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.demo.server import serve
from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.utils import markup

STORED = Path(__file__).parents[1] / "fixtures/format-1"
MARKUP = "<img/src=x/onerror=window.ran=1><b>${window.ran=1}{{value}}`*a*$x$&amp;"
TEXT = "the soup was dull"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
expect.set_options(timeout=30_000)
pytestmark = pytest.mark.filterwarnings("ignore::Warning:gradio.queueing")


@pytest.fixture(scope="module")
def browser_context():
    if (program := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS).new_context(
            viewport={"width": 390, "height": 844}
        )


@pytest.fixture(scope="module")
def port():
    """One origin for all tests, so that the browser caches Gradio's scripts."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def page(browser_context, port):
    """Also asserts that the page requests only its own server, and executes none of the user's text."""
    with browser_context.new_page() as page:
        urls, problems = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("response", lambda reply: "/gradio_api/" in reply.url and not reply.ok and problems.append(reply.url))
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        yield page
        assert page.evaluate("window.ran") is None and page.locator(".result b, .title b").count() == 0
        assert all(url.startswith((f"http://127.0.0.1:{port}/", "data:", "blob:")) for url in urls) and not problems


@pytest.fixture
def open_model(page, port):
    @contextmanager
    def serve_and_open(model, **options):
        with serve(model, port=port, **options) as server:
            page.goto(server.url)
            yield

    return serve_and_open


def submit_form(page, action, **values):
    for label, value in values.items():
        page.get_by_label(label).fill(value)
    page.get_by_role("button", name=action, exact=True).click()


def build_classifier(label_names, **fields):
    fields |= {"id2label": dict(enumerate(label_names)), "ignore_mismatched_sizes": True}
    model = AutoModelForSequenceClassification.from_pretrained(STORED / "classification-lstm", **fields)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(generator=torch.Generator().manual_seed(0))
    return model


def expect_bars(page, record):
    ranked = sorted(record["probabilities"].items(), key=lambda item: -item[1])
    expect(page.locator(".bar")).to_have_text([f"{name}{probability:.1%}" for name, probability in ranked[:20]])


def assert_fits_viewport(page, selector):
    assert page.locator(selector).evaluate("e => e.scrollWidth <= e.clientWidth + 1")
    box = page.locator(selector).bounding_box()
    assert box["x"] + box["width"] <= page.viewport_size["width"]


def compute_contrast(element):
    """WCAG's ratio between the text's color and the most frequent pixel, which is the background."""
    _, background = max(Image.open(io.BytesIO(element.screenshot())).convert("RGB").getcolors(2**24))
    color = re.findall(r"\d+", element.evaluate("e => getComputedStyle(e).color"))
    channels = np.array([background, color], dtype=float) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    luminances = linear @ [0.2126, 0.7152, 0.0722] + 0.05
    return luminances.max() / luminances.min()


def test_language_model_page_scores_and_generates(page, open_model):
    model, lines = STORED / "lm-gpt1", [TEXT, f"the soup was {MARKUP}"]
    with open_model(model):
        submit_form(page, "Score")
        expect(page.get_by_role("alert")).to_have_text("Text is empty. Type something there.")
        submit_form(page, "Score", Text="\n".join(lines))
        spans = [span for score in ours.score(model, None, lines, per="word") for span in score.spans]
        expect(page.locator(".word")).to_have_text([f"{span.text}{span.surprisal:.1f}" for span in spans])
        expect(page.locator(".best .text")).to_have_text(TEXT.split())
        expect(page.locator(".differing .text")).to_have_text(["dull", MARKUP])
        assert spans[-1].surprisal > markup.MAX_COLOR_BITS
        for _ in ("light", "dark"):
            assert min(compute_contrast(page.locator(selector).last) for selector in (".text", ".under")) >= 4.5
            page.evaluate("document.body.classList.add('dark')")

        page.get_by_role("tab", name="Generate").click()
        page.get_by_label("number input for Temperature").fill("0")
        page.get_by_label("number input for New tokens").fill("32")  # the maximum, and the model's positions
        submit_form(page, "Generate", Prompt="the soup")
        expect(page.locator(".answer")).to_have_text(ours.generate(model, "the soup", temperature=0, max_new_tokens=30))
        expect(page.locator(".note")).to_contain_text("limited to 30")
        submit_form(page, "Generate", Prompt="the " * 32)
        expect(page.get_by_role("alert").last).to_contain_text("Shorten the prompt")


def test_page_shows_waiting_and_stops_before_first_token(page, open_model):
    model, is_released, forward_calls = ours.load_model(STORED / "lm-lstm"), Event(), []
    model.register_forward_pre_hook(lambda *_: forward_calls.append(1) or (is_released.wait(30) and None))
    indicators = page.get_by_role("status").filter(has_text="Waiting")
    with open_model(model):
        page.get_by_role("tab", name="Generate").click()
        submit_form(page, "Generate", Prompt="the soup")
        while not forward_calls:
            page.wait_for_timeout(20)
        expect(indicators).to_be_visible()
        page.get_by_role("tab", name="Score").click()
        submit_form(page, "Score", Text=TEXT)
        expect(indicators).to_be_visible()

        page.get_by_role("tab", name="Generate").click()
        with page.expect_request("**/cancel"):
            submit_form(page, "Stop")
        page.wait_for_timeout(200)
        model.register_forward_hook(lambda *_: time.sleep(0.05))
        is_released.set()
        expect(indicators).to_have_count(0)
        page.get_by_role("tab", name="Score").click()
        expect(page.locator(".word")).to_have_count(4)
        call_count = len(forward_calls)
        page.wait_for_timeout(200)
        assert len(forward_calls) == call_count < 16  # of the 64 requested tokens


def test_page_follows_server_restarts(page, open_model, port, tmp_path):
    """Each reload also tests the next model's page."""
    directory = shutil.copytree(STORED / "classification-lstm", tmp_path / "<b>${window.ran=1}{{x}}")
    with open_model(directory):
        expect(page.locator(".title")).to_have_text(directory.name)
        submit_form(page, "Predict", Text=TEXT)
        expect_bars(page, ours.predict(directory, [TEXT])[0])
        assert str(tmp_path) not in page.content()

    submit_form(page, "Predict", Text="the soup was great")
    expect(page.get_by_text("Attempting reconnection")).to_be_visible()
    expect(page.locator(".bar")).to_have_count(0)
    model = build_classifier([MARKUP, *map(str, range(24))])
    with serve(model, port=port):
        expect(page.locator(".title")).to_have_text("classification-lstm")
        expect(page.get_by_label("Text")).to_have_value("the soup was great")
        submit_form(page, "Predict")
        expect_bars(page, ours.predict(model, ["the soup was great"])[0])
        expect(page.get_by_text("The most probable 20 of 25 labels.")).to_be_visible()
        expect(page.get_by_role("button", name="Predict")).to_be_enabled()

    model = build_classifier([MARKUP, *"abcdefghijklmno"], problem_type="multi_label_classification")
    [record] = ours.predict(model, [TEXT])
    with serve(model, port=port):
        with page.expect_event("load"):
            submit_form(page, "Predict", Text=TEXT)
        submit_form(page, "Predict")
        expect_bars(page, record)
        assert 1 < len(record["prediction"]) < 16
        expect(page.locator(".answer")).to_have_text(", ".join(record["prediction"]))


def test_entailment_page_shows_probabilities(page, open_model):
    model = build_classifier(["entailment", "neutral", "contradiction"], task_format="entailment")
    with open_model(model):
        submit_form(page, "Predict", Premise=TEXT, Hypothesis="the film was great")
        expect_bars(page, ours.predict(model, [(TEXT, "the film was great")])[0])


def test_similarity_page_shows_score(page, open_model):
    with open_model(model := STORED / "similarity-gpt1"):
        submit_form(page, "Predict", Sentence1=TEXT, Sentence2="it was good")
        [record] = ours.predict(model, [(TEXT, "it was good")])
        expect(page.locator(".answer")).to_have_text(f"Score: {record['prediction']:.3f}")


def test_summarization_page_shows_summary_and_warning(page, open_model):
    with open_model(model := STORED / "summarization-gpt1"):
        submit_form(page, "Summarize", Source=(text := f"{TEXT}\n" * 30))
        expect(page.locator(".answer")).to_have_text(ours.predict(model, [text])[0]["prediction"])
        expect(page.locator(".note").first).to_have_text(re.compile(r"^The text was truncated to \d+ tokens\.$"))


def test_translation_page_keeps_labels_beside_cells(page, open_model):
    with open_model(STORED / "translation-lstm"):
        submit_form(page, "Translate", Source="soup " * 15)
        expect(page.locator(".columns .label")).to_have_count(15)
        assert_fits_viewport(page, ".heat-map")

        html = markup.render_heat_map(["source"] * 90, ["target"] * 90, np.eye(90))
        page.locator(".result .gpt1-lstm").evaluate("(e, html) => e.outerHTML = html", markup.render_document(html))
        page.locator(".heat-map").evaluate("e => { e.scrollIntoView(); e.scrollTo(1e4, 1e4) }")
        selectors = ".columns .label", ".rows .label", ".heat-map img"
        column, row, cells = (page.locator(selector).last.bounding_box() for selector in selectors)
        assert column["x"] + column["width"] == pytest.approx(cells["x"] + cells["width"], abs=1)
        assert row["y"] + row["height"] == pytest.approx(cells["y"] + cells["height"], abs=1)
        for selector in selectors[:2]:
            expect(page.locator(selector).last).to_be_in_viewport(ratio=0.9)


def test_captioner_page_accepts_only_images(page, open_model, tmp_path):
    model, image, table = STORED / "captioning-resnet", tmp_path / "red.png", tmp_path / "list.csv"
    tiny_images.image("red").save(image)
    table.write_text(f"image\n{image}\n")
    with open_model(model):
        page.locator("input[type=file]").set_input_files(table)
        expect(page.get_by_role("alert")).to_have_text(re.compile(r"^list\.csv is not an image"))
        expect(page.get_by_role("button", name="Choose an image")).to_be_enabled()
        page.locator("input[type=file]").set_input_files(image)
        [record] = ours.predict(model, image, alignment=True)
        expect(page.locator(".answer")).to_have_text(record["prediction"])
        expect(page.locator(".panel")).to_have_text(["", *record["alignment"]["target"][:-1]])
        assert_fits_viewport(page, ".panels")
        uploads = Path(os.environ["GRADIO_TEMP_DIR"])
        assert [*uploads.rglob("red.png")]
    assert not uploads.exists()


def test_server_ignores_gradio_environment_variables(tmp_path, monkeypatch):
    (private := tmp_path / "private.png").write_text("private")
    variables = {"SERVER_NAME": "0.0.0.0", "ALLOWED_PATHS": tmp_path, "TEMP_DIR": tmp_path, "ROOT_PATH": "/elsewhere"}
    variables |= dict.fromkeys(["SHARE", "ANALYTICS_ENABLED", "MCP_SERVER", "SSR_MODE", "VIBE_MODE"], "True")
    for name, value in variables.items():
        monkeypatch.setenv(f"GRADIO_{name}", str(value))
    monkeypatch.chdir(tmp_path)
    resolved_hosts, getaddrinfo = set(), socket.getaddrinfo

    def resolve_loopback(host, *args, **kwargs):
        resolved_hosts.add(host)
        assert host == "127.0.0.1"
        return getaddrinfo(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    model = STORED / "captioning-resnet"
    with serve(model, port=0) as server, httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client:
        config = client.get("/config").json()
        assert server.url.startswith("http://127.0.0.1:") and config["root"] == server.url
        assert not (config["analytics_enabled"] or config["mcp_server"] or config["vibe_mode"])
        assert "default-src 'self'" in client.get("/").headers["content-security-policy"]
        for route in (f"/gradio_api/file={private}", "/gradio_api/file=private.png", "/gradio_api/vibe-code"):
            assert client.get(route).status_code == 404
        assert client.get("/config", headers={"host": "site.invalid"}).status_code == 403
        assert client.post("/gradio_api/upload", headers={"origin": "http://site.invalid"}).status_code == 403

        tiny_images.image("red").save(private)
        file_data = {"path": str(private), "meta": {"_type": "gradio.FileData"}}
        index = next(event["id"] for event in config["dependencies"] if event["backend_fn"])
        client.post("/gradio_api/queue/join", json={"data": [file_data], "fn_index": index, "session_hash": "a"})
        events = client.get("/gradio_api/queue/data", params={"session_hash": "a"}).text
        assert '"success":false' in events and "base64" not in events
    assert resolved_hosts == {"127.0.0.1"}
    assert os.environ["GRADIO_SHARE"] == "True" and [*tmp_path.iterdir()] == [private]


def test_serve_reports_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(InputError, match="another `port`"):
        serve(STORED / "lm-lstm", port=listener.getsockname()[1]).__enter__()


def test_missing_extra_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "gradio", None)
    with pytest.raises(InputError, match=r"pip install .*\[demo\]"):
        serve(STORED / "lm-lstm", port=0).__enter__()
