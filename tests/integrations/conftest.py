import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def freeze_garbage_collector():
    """Trainer calls `gc.collect` often, and traversing the imported modules takes longer than the tests."""
    gc.freeze()
    yield
    gc.unfreeze()
