import gc
import os
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from finetune.upstream import import_bitsandbytes

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # workers inherit the variables
        cache = tempfile.mkdtemp(prefix="finetune-tests-")
        os.environ["FINETUNE_CACHE"] = os.environ.get("FINETUNE_TEST_CACHE", cache)
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    if hasattr(config, "workerinput") or not config.getoption("numprocesses", None):
        import_bitsandbytes()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


def pytest_collection_finish():
    gc.freeze()  # every run ends with a collection, which need not walk torch and transformers each time


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def inline(monkeypatch):
    """Run single-rank jobs in this process, where a test can inject faults."""
    from finetune.launch import training
    from tests.support import run_inline

    monkeypatch.setattr(training, "run_ranks", run_inline)


@pytest.fixture(autouse=True)
def uncompiled(request, monkeypatch):
    """Regions run as they are written, which saves seconds for each, unless the test is marked `compiles`."""
    if not (request.node.get_closest_marker("compiles") or request.node.get_closest_marker("cuda")):
        from finetune.model.kernels.compiled import Region

        monkeypatch.setattr(Region, "run", lambda region, *args: region.function(*args))
