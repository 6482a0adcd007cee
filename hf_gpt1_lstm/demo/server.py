"""The Gradio page, mounted on a loopback uvicorn server so that Gradio's `launch` and its tunnel never run."""

import json
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

from hf_gpt1_lstm.api import ModelOrName, format_argument, load_task_model, markup
from hf_gpt1_lstm.demo.views import Field, LoadedModel, View, build_views, render_response
from hf_gpt1_lstm.errors import InputError, import_extra

HOST, DEFAULT_PORT = "127.0.0.1", 7860
MAX_UPLOAD_SIZE = "64mb"
ALLOWED_ROUTES = re.compile(
    r"/(config|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte)/.+)?"
    r"|/gradio_api/(app_id|info|queue/join|queue/data|cancel|reset|upload|upload_progress|heartbeat/\w+)/?"
)
# Any port is allowed, for SSH tunnels. Another host name indicates DNS rebinding.
LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
# Blocks requests to other origins, whichever a release of Gradio makes.
CONTENT_SECURITY_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"
PAGE_CSS = """
.gradio-container { width: 100%; max-width: 900px !important; margin: auto; }
.app { padding-inline: 12px !important; }
.html-container { padding: 0 !important; }
"""
LOADING_HTML = '<p role="status"><progress style="all: revert"></progress> Waiting for the model…</p>'
# Another server on the same port would answer under this page's model name.
RELOAD_IF_STALE_JS = """
fetch(`${gradio_config.root}/gradio_api/app_id`).then(response => response.json())
  .then(({app_id}) => app_id && app_id !== gradio_config.app_id && location.reload(), () => {});
"""


@dataclass(frozen=True)
class Server:
    url: str
    thread: Thread

    def wait(self) -> None:
        """Block until Ctrl+C."""
        with suppress(KeyboardInterrupt):
            while self.thread.is_alive():
                time.sleep(0.2)  # on Windows, Ctrl+C does not interrupt a `join`


@contextmanager
def serve(model: ModelOrName, *, port: int | None = None, **load_options: Any) -> Iterator[Server]:
    """Serve the model's page for the duration of the block. Uploads are deleted at its end.

    `load_options` are `tokenizer`, `device` and `precision`, as for `predict`. Port 0 selects a free port.
    """
    with _open_listener(port) as listener, TemporaryDirectory() as upload_path, _isolate_environment(upload_path):
        import_extra("gradio", "demo", "The demo")
        import uvicorn

        app = _build_app(LoadedModel(*load_task_model(model, **load_options)))
        # An open page keeps its connection alive, so the shutdown needs a timeout.
        config = uvicorn.Config(app, log_level="critical", ws="none", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://{HOST}:{listener.getsockname()[1]}"
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise RuntimeError("The demo's server did not start.")
                time.sleep(0.02)
            yield Server(url, thread)
        finally:
            server.should_exit = True
            thread.join()


def _build_app(loaded: LoadedModel) -> Any:
    import gradio
    from fastapi import FastAPI

    page, options = build_page(loaded), get_page_options()
    app = gradio.mount_gradio_app(FastAPI(openapi_url=None), page, path="/", server_name=HOST, **options)
    return AllowlistMiddleware(app)


def get_page_options() -> dict[str, Any]:
    """The keyword arguments that `mount_gradio_app` and a Space's `launch` share."""
    import gradio

    theme = gradio.themes.Default(primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["monospace"])
    theme.set(block_info_text_color="*neutral_500")  # the default is too pale to read
    appearance = {"theme": theme, "css": PAGE_CSS, "footer_links": []}
    return appearance | {"max_file_size": MAX_UPLOAD_SIZE, "show_error": False, "ssr_mode": False}


def build_page(loaded: LoadedModel) -> Any:
    """The model's `gradio.Blocks`."""
    import gradio as gr

    name = str(loaded.model.name_or_path)
    name = Path(name).resolve().name if name and Path(name).is_dir() else name  # a screenshot shows no path
    name = name or type(loaded.model).__name__
    views = build_views(loaded)
    description = f"{type(loaded.model).__name__}, {loaded.model.num_parameters():,} parameters"
    with gr.Blocks(title="gpt1-lstm", analytics_enabled=False) as page:
        header = markup.render_block("title", name), markup.render_block("aside", description)
        gr.HTML(markup.render_document(*header))
        for view in views:
            with gr.Tab(view.action) if len(views) > 1 else nullcontext():
                _add_form(page, view)
    page.app_id = secrets.randbits(53)  # Gradio's repeats after `random.seed`
    return page


def _add_form(page: Any, view: View) -> None:
    import gradio as gr

    inputs = [_build_component(page, field) for field in view.fields]
    with gr.Row():
        is_upload = isinstance(inputs[0], gr.UploadButton)  # uploading an image submits the form
        button: Any = inputs[0] if is_upload else gr.Button(view.action, variant="primary")
        stop = gr.Button("Stop") if view.is_streaming else None
    result, status = gr.HTML(elem_classes="result"), gr.HTML()

    def update_in_browser(listener: Any, values: dict[Any, Any], js: str = "") -> Any:
        """Needs no server, which may be busy or down."""
        js = f"() => {{ {js} return {json.dumps([*values.values()])}; }}"
        return listener(None, None, [*values], js=js, show_progress="hidden")

    idle = {button: gr.update(interactive=True), status: ""}
    running = {button: gr.update(interactive=False), status: LOADING_HTML, result: ""}
    event = update_in_browser(button.upload if is_upload else button.click, running, RELOAD_IF_STALE_JS).then(
        partial(render_response, view),
        inputs,
        result,
        show_progress="hidden",
        api_visibility="private",
        concurrency_id="model",  # one request at a time, whichever form it comes from
    )
    update_in_browser(event.then, idle)
    update_in_browser(event.failure, idle)
    if stop is not None:
        # Gradio cannot cancel a request that the server has not acknowledged, so Stop first makes a round trip.
        stop_time = gr.Number(visible="hidden")
        stop.click(lambda: time.time(), None, stop_time, api_visibility="private")
        stop_time.change(None, cancels=event)


def _build_component(page: Any, field: Field) -> Any:
    import gradio as gr

    if field.input_type == "image":
        return gr.UploadButton(field.label, variant="primary")
    if field.input_type == "number":
        minimum, maximum, step, default = field.slider_range
        return gr.Slider(minimum, maximum, default, step=step, label=field.label, info=field.hint)
    textbox = gr.Textbox(label=field.label, info=field.hint, lines=2, max_lines=12)
    # The text survives a reload, by which the page reconnects.
    stored_text = f"sessionStorage[{json.dumps(field.label)}]"
    textbox.change(None, textbox, js=f"text => {{ {stored_text} = text; }}")
    page.load(None, None, textbox, js=f"() => {stored_text} ?? {json.dumps(gr.skip())}", show_progress="hidden")
    return textbox


def _open_listener(port: int | None) -> socket.socket:
    if port is None:
        with suppress(OSError):
            return socket.create_server((HOST, DEFAULT_PORT))
    try:
        return socket.create_server((HOST, port or 0))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(f"Cannot serve on port {port}: {reason}. Choose another {format_argument('port')}.") from error


@contextmanager
def _isolate_environment(upload_path: str) -> Iterator[None]:
    """Hide inherited GRADIO_* variables, which could expose files or send the inputs to another host."""
    inherited = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("GRADIO_")}
    overrides = {"GRADIO_TEMP_DIR": upload_path, "GRADIO_ANALYTICS_ENABLED": "False", "GRADIO_RUN_HISTORY": "False"}
    os.environ.update(overrides)
    try:
        yield
    finally:
        for name in overrides:
            del os.environ[name]
        os.environ.update(inherited)


class AllowlistMiddleware:
    """Allows only the page's requests. Gradio's other routes can serve files, fetch URLs and edit code."""

    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from starlette.datastructures import Headers, MutableHeaders
        from starlette.responses import PlainTextResponse

        async def send_with_policy(message: Any) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = CONTENT_SECURITY_POLICY
            await send(message)

        app = self.app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            host = headers.get("host", "")
            if not LOOPBACK_HOST.fullmatch(host) or headers.get("origin") not in (None, f"http://{host}"):
                app = PlainTextResponse("The demo answers only its own page, at 127.0.0.1 or localhost.", 403)
            elif not ALLOWED_ROUTES.fullmatch(scope["path"]):
                app = PlainTextResponse("Not found.", 404)
        await app(scope, receive, send_with_policy)
