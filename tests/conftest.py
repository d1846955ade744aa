import os

# Set before any library reads them. Test workers share the cores, so each takes one thread.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", COLUMNS="160")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture
def toy(tmp_path):
    from tests.toy_runs import Toy

    return Toy(tmp_path)


@pytest.fixture(autouse=True)
def messages_reach_caplog(caplog):
    caplog.set_level("INFO", logger="geoalloc")
