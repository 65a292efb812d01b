import collections
import contextlib
import gc
import importlib
import logging
import os
import shutil
import signal
import sys
from pathlib import Path

from refqd_mpi.cluster.environment import prepare_environment
from refqd_mpi.cluster.gpus import gpu_obstacle
from refqd_mpi.cluster.resources import survey

prepare_environment()  # Before NumPy and JAX are loaded, as in a real run.
gc.set_threshold(50_000)  # Tracing makes millions of objects.
# Only the tests that ask for a GPU get one.
if "TEST_GPUS" not in os.environ:
    here = survey()
    every = ",".join(str(gpu.number) for gpu in here.gpus)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", every)
    os.environ["TEST_GPUS"] = "" if gpu_obstacle(0, here) else visible
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["NUMBA_OPT"] = "0"  # pyribs compiles anew in every process.
os.environ.pop("RESUME", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Every job would compile the package anew.

import hypothesis  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402

from refqd_mpi.cli.commands import COMMANDS  # noqa: E402
from refqd_mpi.cluster.devices import start_jax  # noqa: E402
from refqd_mpi.cluster.placement import Placement  # noqa: E402
from refqd_mpi.config.catalog import Catalog  # noqa: E402

start_jax(Placement(threads=1, gpus=[], evaluates_on_gpu=False))
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


def pytest_configure(config):
    config.option.loadscopereorder = False  # It would put the files with the most tests first.


def pytest_collection_modifyitems(items):
    """Hand out the files with many slow tests first, so that the workers end together."""
    slow = collections.Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow[item.path])


def is_hasty(item):
    mark = item and item.get_closest_marker("hasty")
    return bool(mark) and mark.args != (False,)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item, nextitem):
    """Apply the mark `hasty` to a test and to the fixtures that it sets up."""
    from tests.support.hasty import unoptimised

    now, then = is_hasty(item), is_hasty(nextitem)
    with unoptimised() if now else contextlib.nullcontext():
        result = yield
    if now != then:
        jax.clear_caches()  # They do not tell the two kinds of program apart.
    return result


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """One cache for all tests, not the user's. It begins empty, unless TEST_CACHE names one."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared
    os.environ["REFQD_MPI_CACHE"] = os.environ.get("TEST_CACHE") or str(shared / "cache")


@pytest.fixture(scope="session", autouse=True)
def catalog(tmp_path_factory):
    """The project's configs, and those of the toy task and the faulty emitter."""
    folder = tmp_path_factory.mktemp("configs")
    for source in (Catalog().folder, Path(__file__).parent / "support" / "configs"):
        shutil.copytree(source, folder, dirs_exist_ok=True)
    os.environ["TEST_CONFIGS"] = str(folder)
    return Catalog(folder, COMMANDS)


@pytest.fixture(autouse=True)
def interruptible():
    """A command leaves its own handler behind, and a background job begins with none."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def world():
    from refqd_mpi.cluster.world import World

    return World()


@pytest.fixture
def train(world, catalog):
    """The `train` command in this process, which spares a test the start-up time."""
    from refqd_mpi.cli.train import run
    from refqd_mpi.job.console import show_notes

    show_notes()
    yield lambda *words: run(world, words, catalog)
    logger = logging.getLogger("refqd_mpi")
    logger.handlers, logger.propagate = [], True


@pytest.fixture
def one_core(monkeypatch):
    """For runs in this process that are not about threads, each of which compiles for itself."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a module into the working folder, and forget all about it as a new process would."""
    from refqd_mpi.tasks.loaded import forget_definitions

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    written = set()

    def write(name, text):
        (tmp_path / f"{name}.py").write_text(text)
        written.add(name)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        forget_definitions()

    yield write
    for name in written:
        sys.modules.pop(name, None)


@pytest.fixture
def command(train, world, catalog):
    """Any other command in this process."""

    def call(name, *words):
        ranks = [world] * COMMANDS[name].on_all_ranks
        module = importlib.import_module(f"refqd_mpi.cli.{name}")
        return module.run(*ranks, list(map(str, words)), catalog)

    return call
