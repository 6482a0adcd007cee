import pytest

from hf_gpt1_lstm.utils.files import write_atomically


@pytest.mark.parametrize("sync", [False, True])
def test_write_atomically_replaces_the_file_only_on_success(tmp_path, sync):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path, sync=sync) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    with write_atomically(path, sync=sync) as temporary_path:
        temporary_path.write_text("new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new"]
