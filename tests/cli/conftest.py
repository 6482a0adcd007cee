import sys

import pytest
import tiny
from huggingface_hub import constants

from hf_gpt1_lstm.cli.main import main


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path, tmp_path_factory):
    """Runs in a directory that holds reviews.csv. Returns the exit status, or its message, and the output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path_factory.mktemp("assets"))
    lines = [f"{row['text']},{row['label']}\n" for row in tiny.reviews()]
    (tmp_path / "reviews.csv").write_text("text,label\n" + "".join(lines))

    def run_main(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["gpt1-lstm", *map(str, arguments)])
        with pytest.raises(SystemExit) as exception_info:
            main()
        return exception_info.value.code, capsys.readouterr().out

    return run_main
