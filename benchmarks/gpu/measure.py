"""Runs the tests that need a GPU and then `bench`, each within its time, and saves all as JSON.

`launch/gpu.sh` starts this. A step that runs out of time keeps the figures that it has completed.
"""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import psutil

from refqd_mpi.cluster.gpus import gpu_obstacle
from refqd_mpi.cluster.resources import survey
from refqd_mpi.common.errors import Exit
from refqd_mpi.common.files import replacing

ROOT = Path(__file__).parents[2]
_SECONDS, _GRACE = 460.0, 8.0
"""For all steps together, and for one to end after its signal."""
_BENCH = (sys.executable, "-m", "refqd_mpi", "bench", "generations", "json={}.json")
_LARGE = (
    *("task=hopper_uni", "emitter=ME", "network.mlp_hidden_layer_sizes=[64,64]", "device=gpu"),
    "framework.n_init_cvt_samples=4096",
)
_BATCHES = ("16384", "2048", "100")
_ROOMY = (12, 40e9)
"""The cores and the card's bytes with which the benchmarks can compile beside the tests."""
_RANKS = 8
Found = dict[str, Any]


class Step(NamedTuple):
    """A command, in which {} stands for the stem of the file that it writes."""

    name: str
    seconds: float
    command: Sequence[str]
    beside: Sequence[Sequence[str]] = ()
    """Commands that run for as long as it does, only to fill the cache for later steps."""


def steps(found: dict[str, Found], cores: int, memory: int = 0) -> Iterator[Step]:
    """Yield the steps, the most wanted first. `found` has the results of those so far."""
    workers = f"--numprocesses={max(1, min(6, cores // 2))}"
    tests = (
        "-m",
        "pytest",
        "-q",
        "-m",
        "gpu",
        "tests/gpu/test_jobs.py",
        workers,
        "--dist=loadgroup",
    )
    once = (*_BENCH[:-1], *_LARGE, "engine=cuda", "warmup=1", "rounds=1")
    is_roomy = cores >= _ROOMY[0] and memory >= _ROOMY[1]
    compiling = [(*once, f"emitter.env_batch_size={batch}") for batch in _BATCHES if is_roomy]
    yield Step("tests", 200, [sys.executable, *tests, "--junitxml={}.xml"], compiling)
    large = (*_BENCH, *_LARGE, f"emitter.env_batch_size={','.join(_BATCHES)}")
    yield Step("cuda", 200, [*large, "engine=cuda"])
    has_qdax = bool(found["cuda"].get("generations"))
    on_xla = Step("xla", 200, [*large, "engine=xla", f"peers={not has_qdax}"])
    if not has_qdax:
        yield on_xla
    mpirun = shutil.which("mpirun", path=Path(sys.executable).parent) or "mpirun"
    ranks = (mpirun, "-n", str(min(_RANKS, cores)), *_BENCH)
    yield Step("cpu", 50, [*ranks, "device=cpu"])
    yield Step("learner_gpu", 60, [*ranks, "device=learner_gpu"])
    if has_qdax:
        yield on_xla
    yield Step("overlap", 40, [*ranks, "device=learner_gpu", "overlap=true"])


def take(step: Step, seconds: float, folder: Path) -> Found:
    """Run a step for at most so long, and return how it ended and what it wrote."""
    stem, began = folder / step.name, time.monotonic()
    command = [word.replace("{}", str(stem)) for word in step.command]
    print(f"\n{step.name}, in at most {seconds:.0f} s", flush=True)
    try:
        ending = _run(command, seconds, step.beside) if seconds > 0 else "no time"
    except OSError as error:
        ending = f"failed: {error}"
    found: Found = {"ending": ending, "seconds": round(time.monotonic() - began, 1)}
    if (figures := stem.with_suffix(".json")).exists():
        found |= json.loads(figures.read_bytes())
    with contextlib.suppress(OSError, ElementTree.ParseError):
        cases = ElementTree.parse(stem.with_suffix(".xml")).iter("testcase")
        found["tests"] = {x.get("name"): _outcome(x) for x in cases if x.get("name")}
    return found


def _run(command: Sequence[str], seconds: float, beside: Sequence[Sequence[str]]) -> str:
    """Pytest and `bench` both take an interrupt as a request to save and stop."""
    with contextlib.ExitStack() as running:
        for words in beside:
            running.enter_context(_started(words, subprocess.DEVNULL))
        process = running.enter_context(_started(command, None))
        try:
            return f"failed with status {x}" if (x := process.wait(seconds)) else "finished"
        except psutil.TimeoutExpired:
            running.callback(_kill, process.children(recursive=True))  # They may outlive it.
            process.send_signal(signal.SIGINT)
            psutil.wait_procs([process], _GRACE)
            return "ran out of time"


@contextlib.contextmanager
def _started(command: Sequence[str], output: int | None) -> Iterator[psutil.Popen]:
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
    with psutil.Popen(command, cwd=ROOT, **streams) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                _kill([*process.children(recursive=True), process])


def _kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def _outcome(case: ElementTree.Element) -> str:
    endings = (x for x in case if x.tag in ("failure", "error", "skipped"))
    return next((f"{x.tag}: {x.get('message', '')[:2000]}" for x in endings), "passed")


def ratios(found: dict[str, Found]) -> dict[str, float]:
    """Return how many times as fast each job was as QDax's, or as the same ranks without a GPU."""
    timed = {name: step.get("generations", []) for name, step in found.items()}
    large = [(engine, x) for engine in ("cuda", "xla") for x in timed.get(engine, [])]
    qdax = {x["batch"]: x["qdax_seconds"] for _, x in large if x["qdax_seconds"]}
    gains = {
        f"{x['job']}, engine={engine}, beside QDax": qdax[x["batch"]] / x["seconds"]
        for engine, x in large
        if x["batch"] in qdax
    }
    for alone in timed.get("cpu", []):
        for x in (*timed.get("learner_gpu", []), *timed.get("overlap", [])):
            name = f"{x['job']}, a GPU and {x['ranks']} ranks, beside those alone"
            gains[name] = alone["seconds"] / x["seconds"]
    return gains


def measure(path: Path, cores: int, memory: int = 0, seconds: float = _SECONDS) -> bool:
    """Take all steps, save after each, and return whether none failed."""
    found: dict[str, Found] = {}
    deadline = time.monotonic() + seconds

    def save() -> None:
        with replacing(path) as file:
            file.write(json.dumps({"ratios": ratios(found), "steps": found}, indent=1).encode())

    save()
    with tempfile.TemporaryDirectory() as folder:
        for step in steps(found, cores, memory):
            left = deadline - time.monotonic() - _GRACE
            found[step.name] = take(step, max(0, min(step.seconds, left)), Path(folder))
            save()
    print("", *(f"{name}: {step['ending']}" for name, step in found.items()), sep="\n")
    print("", *(f"{ratio:6.2f}  {name}" for name, ratio in ratios(found).items()), sep="\n")
    print(f"saved in {path}")
    outcomes = [
        x for step in found.values() for x in (step["ending"], *step.get("tests", {}).values())
    ]
    return not any(outcome.startswith(("fail", "error")) for outcome in outcomes)


def main(words: Sequence[str]) -> int:
    path, here = Path(words[0] if words else "gpu.json").absolute(), survey()
    if words[1:] or path.suffix != ".json" or not path.parent.is_dir():
        obstacle: str | None = "give at most one argument: a .json file, in a folder that exists"
    else:
        obstacle = gpu_obstacle(0, here)
    if obstacle:
        print(f"error: {obstacle}", file=sys.stderr)
        return Exit.REFUSED
    passed = measure(path, len(here.cores), min(gpu.memory for gpu in here.gpus))
    return Exit.FINISHED if passed else Exit.FAILED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
