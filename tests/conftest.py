import pytest
import tiny
import torch

torch.set_num_threads(1)  # tiny models are slower on more


@pytest.fixture(autouse=True)
def restore_thread_count():
    """CTranslate2 changes OpenMP's thread count, on which bit-identical results depend."""
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """`trained(task, family)` is the directory of a tiny model, trained once for all tests."""
    runs = {}

    def get_model_directory(task, family="lstm"):
        if (task, family) not in runs:
            steps = 400 if task in ("tagging", "summarization") else 150
            runs[task, family] = tiny.train(
                task, tmp_path_factory.mktemp("run"), family, max_steps=steps, eval_steps=steps
            )
        return runs[task, family].out

    return get_model_directory
