import gc
import os
import shutil
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from finetune.common.upstream import import_bitsandbytes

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
        gc.disable()  # until the tests are collected, nearly all that is made are the libraries' lasting objects
        import_bitsandbytes()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "inline" in item.fixturenames and not item.get_closest_marker("fast"):  # a whole run takes seconds
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # every run ends with a collection, which need not walk torch and transformers each time
    gc.set_threshold(50_000)
    gc.enable()


def pytest_runtest_logfinish():
    """The same goes for all that a test has imported or cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Only a power cut could tell the difference. Processes that a test starts still wait."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def inline(monkeypatch):
    """Run single-rank jobs in this process, where a test can inject faults."""
    from finetune.launch import session
    from tests.support import run_inline

    monkeypatch.setattr(session, "run_ranks", run_inline)


@pytest.fixture(autouse=True)
def uncompiled(request, monkeypatch):
    """Regions run as they are written, which saves seconds for each, unless the test is marked `compiles`."""
    if not (request.node.get_closest_marker("compiles") or request.node.get_closest_marker("cuda")):
        from finetune.model.kernels.compiled import Region

        monkeypatch.setattr(Region, "run", lambda region, *args: region.function(*args))


@pytest.fixture(autouse=True)
def assumed_rates(request, monkeypatch):
    """Timing the machine takes a process of its own for each dtype, so only slow tests do."""
    if not request.node.get_closest_marker("slow") or "inline" in request.fixturenames:
        monkeypatch.setattr("finetune.prepare.pipeline.measured_rates", lambda *_: None)


@pytest.fixture(autouse=True)
def fired(request, monkeypatch):
    """The guards that made a finding. A test that is marked `fires` fails unless those that it names did."""
    from finetune.common.findings import Finding

    guards, initialize = set(), Finding.__init__

    def noting(finding, *args, **kwargs):
        initialize(finding, *args, **kwargs)
        guards.add(finding.guard)

    monkeypatch.setattr(Finding, "__init__", noting)
    yield guards
    assert {name for marker in request.node.iter_markers("fires") for name in marker.args} <= guards
