"""The demo page in a Space, where Gradio's own server runs it. The `app.py` that `push` uploads calls this module."""

from typing import Any

from hf_gpt1_lstm.api import load_task_model
from hf_gpt1_lstm.demo.server import build_page, get_page_options
from hf_gpt1_lstm.demo.views import LoadedModel


def build_space_page(model_id: str, revision: str | None) -> Any:
    """A private model needs the environment variable HF_TOKEN, which a Space sets from its secret of that name."""
    return build_page(LoadedModel(*load_task_model(model_id, revision=revision)))


def launch_page(page: Any) -> None:
    """Serve at GRADIO_SERVER_NAME and GRADIO_SERVER_PORT, which the Space sets."""
    page.launch(**get_page_options(), share=False)
