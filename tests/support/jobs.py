"""Starting real jobs, and reading what they leave."""

import atexit
import contextlib
import csv
import functools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil

from refqd_mpi.config.composition import compose, validate

ROOT = Path(__file__).parents[2]
MPIRUN = shutil.which("mpirun", path=Path(sys.executable).parent) or "mpirun"
TWO_NODES = {"MPIR_CVAR_NUM_CLIQUES": "2"}
TEST_LAUNCHER = ("-m", "tests.support.launch")
# XLA takes far longer to optimise Brax than a test takes to run it.
UNOPTIMISED = {"xla_backend_optimization_level": 0}
if version("jaxlib").startswith("0.10."):  # Later ones may lack the option, and refuse it.
    UNOPTIMISED["xla_cpu_use_fusion_emitters"] = False
HASTY = {"XLA_FLAGS": " ".join(f"--{k}={str(v).lower()}" for k, v in UNOPTIMISED.items())}


def small(emitter, task="toy"):
    """Settings for a quick run: a batch that divides by nothing, and a period of 3 generations."""
    words = [
        f"task={task}",
        f"emitter={emitter}",
        "task.log_period=1",
        "emitter.reeval_factor=3",
        "emitter.env_batch_size=23",
        "chunk_size=5",
        "framework.n_centroids=30",
        "framework.n_init_cvt_samples=600",
    ]
    shared = "representation_" * ("Ref" in emitter)
    if task.endswith("-v5"):
        words = replace(words, "emitter.env_batch_size=7", "chunk_size=3", "task.episode_len=25")
        words += [
            "task.reeval_period=1",
            "task.obs_shape=[21,16]",
            f"network.{shared}conv_features=[3,4]",
            f"network.{shared}conv_kernel_sizes=[[4,4],[3,3]]",
            f"network.{shared}conv_strides=[2,2]",
        ]
    words.append(f"network.{shared}mlp_hidden_layer_sizes=[8,8]")
    if emitter.startswith("DC") and task == "toy":
        words += ["task.clips=true", "task.random_starts=true"]
    if "PGA" in emitter or emitter.startswith("DC"):
        words += [
            "emitter.critic_net.mlp_hidden_layer_sizes=[16]",
            "emitter.num_critic_training_steps=7",
            "emitter.num_pg_training_steps=4",
        ]
    if "DQN" in emitter:
        words += [
            "emitter.num_dqn_training_steps=7",
            "emitter.num_mutation_steps=4",
            "emitter.target_policy_update_interval=3",
        ]
    if "PGA" in emitter or "DQN" in emitter or emitter.startswith("DC"):
        words += ["emitter.batch_size=8", "emitter.replay_buffer_size=701"]
    if shared:
        words.append("emitter.num_decision_updating_representation=3")
    return words


def replace(words, *changes):
    """Return `words` with these settings added, or put in place of their namesakes."""
    return list({word.partition("=")[0]: word for word in (*words, *changes)}.values())


def configure(catalog, *words):
    """Return the validated settings and the algorithm that they give."""
    config = validate(compose(words, catalog))
    return config, config.framework.algorithm(config)


@functools.cache
def _fork_server():
    """Return the running `fork_server.py`, which ends with this process, and its socket's path."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := f"{folder}/socket")
        listener.listen(128)
        server = psutil.Popen(
            [sys.executable, "-m", "tests.support.fork_server", str(listener.fileno())],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            cwd=ROOT,
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
        )
    return server, path


@contextlib.contextmanager
def started(
    *words,
    ranks=None,
    env=None,
    program=TEST_LAUNCHER,
    cwd=None,
    launcher=(MPIRUN,),
    within=(),
    forked=False,
    **streams,
):
    """Yield a running job, of which nothing is left afterwards. Without `ranks`, no launcher.

    A `forked` job saves two seconds of imports in each rank; `fork_server.py` says what it is
    unfit for. Only one may run at a time.
    """
    if forked:
        (server, path), (_, module) = _fork_server(), program
        program = ("-I", "-S", str(ROOT / "tests/support/relay.py"), path, module)
    launcher = [] if ranks is None else [*launcher, "-n", str(ranks), *within]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    job = psutil.Popen(
        [*launcher, sys.executable, *program, *map(str, words)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        text=True,
        **streams,
    )
    with job:
        try:
            yield job
        finally:
            kill(job)
            while forked and (left := list(filter(_alive, server.children(recursive=True)))):
                _kill_all(left)


def kill(job):
    with contextlib.suppress(psutil.NoSuchProcess):
        _kill_all([*job.children(recursive=True), job])


def _kill_all(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(map(_alive, processes)))


def _alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def ranks_of(job):
    """Return a job's processes by rank."""
    found = {child.environ().get("PMI_RANK"): child for child in job.children(recursive=True)}
    return {int(rank): process for rank, process in found.items() if rank is not None}


def finish(job, timeout=300):
    stdout, stderr = job.communicate(timeout=timeout)
    return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)


def run_job(*words, status=0, timeout=300, **options):
    with started(*words, **options) as job:
        result = finish(job, timeout)
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


def wait_until(condition, timeout=120, pause=0.005):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


def rows(folder):
    with open(Path(folder, "metrics.csv"), newline="") as file:
        return list(csv.DictReader(file))


def count_rows(folder):
    path = Path(folder, "metrics.csv")
    return max(path.read_bytes().count(b"\n") - 1, 0) if path.exists() else 0


def column(folder, name):
    return np.array([float(row[name] or "nan") for row in rows(folder)])


def arrays(path):
    with np.load(path, allow_pickle=False) as stored:
        return dict(stored)


def newest_checkpoint(folder):
    return max(Path(folder, "checkpoints").glob("*.npz"))


def assert_same_run(one, other):
    """The archives, the whole states and every metric but time and traffic agree bit for bit."""

    def contents(folder):
        results = [path for path in Path(folder).glob("*.npz") if "study" not in path.name]
        assert len(results) >= 2
        stored = {f"{path.name}/{k}": v for path in results for k, v in arrays(path).items()}
        stored |= arrays(newest_checkpoint(folder))
        del stored["run"], stored["state/total_time"]
        return {name: (array.shape, array.tobytes()) for name, array in stored.items()}

    def results(folder):
        def is_result(name):
            return not name.endswith("time") and not name.startswith(("bytes", "digest"))

        return [{k: v for k, v in row.items() if is_result(k)} for row in rows(folder)]

    assert results(one) == results(other)
    first, second = contents(one), contents(other)
    assert [name for name in first | second if first.get(name) != second.get(name)] == []


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
