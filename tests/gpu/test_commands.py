"""What `launch/gpu.sh` and `.ci/gpu-compile` decide by themselves."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from benchmarks.gpu import measure
from benchmarks.gpu.compile import faults_of
from benchmarks.gpu.offline import count_kernels
from tests.support.jobs import ROOT

BENCH = """
import json, signal, subprocess, sys, time
path, seconds, qdax = sys.argv[1:]
found = {"job": "J", "batch": 8, "ranks": 2, "seconds": float(seconds), "qdax_seconds": float(qdax)}
child = subprocess.Popen(["sleep", "600"]) if qdax != "0" else None
signal.signal(signal.SIGINT, signal.SIG_IGN)
json.dump({"generations": [found], "child": child and child.pid}, open(path, "w"))
time.sleep(600 if child else 0)
"""
TESTS = "def test_good(): pass\ndef test_bad(): assert 1 == 2"


@pytest.mark.slow
def test_steps_that_hang_or_fail_keep_their_figures_and_leave_no_process(tmp_path, monkeypatch):
    (tmp_path / "test_two.py").write_text(TESTS)
    tests = [sys.executable, "-m", "pytest", str(tmp_path / "test_two.py"), "--junitxml={}.xml"]
    bench = [sys.executable, "-c", BENCH, "{}.json"]
    steps = [
        measure.Step("tests", 120, tests, beside=[["sleep", "1000"]]),
        measure.Step("cuda", 5, [*bench, "0.5", "3"]),
        measure.Step("xla", 60, [*bench, "2", "0"]),
        measure.Step("cpu", 60, [*bench, "4", "0"]),
        measure.Step("learner_gpu", 60, [*bench, "1.6", "0"]),
        measure.Step("overlap", 60, ["no-such-mpirun"]),
    ]
    monkeypatch.setattr(measure, "steps", lambda *_: steps)
    monkeypatch.setattr(measure, "_GRACE", 0.1)
    assert not measure.measure(tmp_path / "gpu.json", cores=2)
    found = json.loads((tmp_path / "gpu.json").read_text())
    assert found["ratios"] == {
        "J, engine=cuda, beside QDax": 6,
        "J, engine=xla, beside QDax": 1.5,
        "J, a GPU and 2 ranks, beside those alone": 2.5,
    }
    endings = [step["ending"].partition(":")[0] for step in found["steps"].values()]
    assert endings == ["failed with status 1", "ran out of time", *["finished"] * 3, "failed"]
    outcomes = found["steps"]["tests"]["tests"]
    assert outcomes == {"test_good": "passed", "test_bad": "failure: assert 1 == 2"}
    child = found["steps"]["cuda"]["child"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_once_the_time_is_up_no_step_starts_and_qdax_is_timed_once(tmp_path):
    assert measure.measure(tmp_path / "gpu.json", cores=2, seconds=0)
    found = json.loads((tmp_path / "gpu.json").read_text())["steps"]
    assert {step["ending"] for step in found.values()} == {"no time"} and len(found) == 6
    for cuda, peers in (({"generations": [1]}, "peers=False"), ({}, "peers=True")):
        (xla,) = (step for step in measure.steps({"cuda": cuda}, 2) if step.name == "xla")
        assert peers in xla.command
    machines = [(16, 80 << 30), (8, 80 << 30), (16, 16 << 30)]
    assert [len(next(measure.steps({}, *machine)).beside) for machine in machines] == [3, 0, 0]


def test_an_environment_that_has_the_packages_is_used_and_no_gpu_is_one_message(tmp_path):
    (plugin := tmp_path / "made_up-1.dist-info").mkdir()
    (plugin / "METADATA").write_text("Name: made_up\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[jax_plugins]\nxla_cuda13 = nowhere\n")
    env = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path), "PIP_NO_INDEX": "1"}
    result = subprocess.run(
        [ROOT / "launch/gpu.sh"], env=env, cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    (message,) = result.stderr.splitlines()
    assert result.returncode == 2 and "sees no GPU" in message


HLO = """
%inner (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  ROOT %a = f32[] fusion(%p), kind=kLoop, calls=%fused
}
%test (p: f32[]) -> pred[] {
  ROOT %b = pred[] fusion(%p), calls=%fused
}
%body (p: (f32[], s32[])) -> f32[] {
  %c = (f32[], /*index=1*/s32[]) custom-call(%p), custom_call_target="ours"
  %d = f32[] get-tuple-element(%c), index=0
  %e = f32[] copy(%d)
  ROOT %f = f32[] while(%e), condition=%test, body=%inner, backend_config={"known_trip_count":{"n":"4"}}
}
ENTRY %main (p: f32[]) -> f32[] {
  %g = f32[] conditional(%p), branch_computations={%inner, %body}
  ROOT %h = f32[] while(%g), condition=%test, body=%body
}
"""  # noqa: E501


def test_kernels_are_counted_through_loops_and_branches():
    """The body has 2 + 4, and its loop's test one more."""
    assert count_kernels(HLO) == (6 + 7, 7)


def test_a_program_that_is_over_its_cap_or_has_none_is_a_fault():
    found = {"a": {"step": 21, "MB": 5}, "b": {"step": 20}, "new": {"step": 1}}
    caps = {"a": {"step": 20, "MB": 5}, "b": {"step": 20}, "gone": {"step": 1}}
    faults = ["new has no cap", "gone was not compiled", "a has step 21, and a cap of 20"]
    assert list(faults_of(found, caps)) == faults
