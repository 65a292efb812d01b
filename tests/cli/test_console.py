"""What the user sees."""

import os
import pkgutil
import pty
import re
import subprocess
import sys
import termios
import zipfile

import pytest

from refqd_mpi.cli.commands import COMMANDS
from refqd_mpi.cli.main import main
from refqd_mpi.config.catalog import Catalog
from tests.support.jobs import ROOT, run_job, small, started

PROGRAM = ("-m", "refqd_mpi")


def imported_by(*words, **options):
    result = run_job(*words, program=("-X", "importtime", *PROGRAM), **options)
    return result, set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))


def test_help_lists_what_there_is_and_imports_nothing_slow():
    result, modules = imported_by("--help")
    for name in ("train", *Catalog().choices("task"), *Catalog().choices("emitter")):
        assert name in result.stdout
    assert "refqd_mpi" in modules
    assert not modules & {"numpy", "jax", "mpi4py", "hydra", "pydantic"}


def test_each_commands_help_explains_all_of_its_settings(capsys):
    for name, command in COMMANDS.items():
        assert main([name, "--help"]) == 0
        text = capsys.readouterr().out
        assert (ROOT / "docs" / f"{command.page}.md").exists()
        assert f"refqd_mpi {'[COMMAND]' if name == 'train' else name} " in text.splitlines()[0]
        model = command.settings and pkgutil.resolve_name(f"refqd_mpi.{command.settings}")
        for key in model.model_fields if model else ():
            assert re.search(rf"^  {key}=\S+  +[A-Z]", text, re.MULTILINE), (name, key)
    result, modules = imported_by("reeval", "logs", "-h")
    assert re.search(r"starts=random .* One of random, scored", " ".join(result.stdout.split()))
    assert not modules & {"jax", "mpi4py"}


@pytest.mark.slow
def test_help_is_printed_once_under_a_launcher():
    assert run_job("-h", ranks=3, program=PROGRAM).stdout.count("usage:") == 1


@pytest.mark.slow
def test_a_cold_start_makes_no_noise_and_a_warm_one_needs_no_brax(tmp_path):
    """Loading the half cheetah makes Brax, Warp and MuJoCo all speak up."""
    words, work = small("ME", "halfcheetah_uni"), tmp_path / "work"
    options = {"cwd": work, "env": {"REFQD_MPI_CACHE": str(tmp_path / "cache")}}
    work.mkdir()
    cold = run_job(*words, "generations=1", "out=run", ranks=2, program=PROGRAM, **options)
    assert cold.stderr == ""
    assert [line.split(" ")[0] for line in cold.stdout.splitlines()] == [
        *("ME", "folder:", "23", ""),
        *("ranks", "0-1", ""),
        *("generation", "generation", "finished:"),
    ]
    assert os.listdir(work) == ["run"]
    assert len(list((tmp_path / "cache").glob("halfcheetah*"))) == 1
    _, modules = imported_by(*words, "generations=2", "out=run", **options)
    assert "jax" in modules and not modules & {"brax", "mujoco"}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [None, 2])
def test_a_terminal_gets_a_bar_with_an_estimate(tmp_path, ranks):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 110))
    words, seen = [*small("ME"), "generations=1e6", f"out={tmp_path}"], b""
    with started(*words, ranks=ranks, stdout=terminal), open(screen, "rb", buffering=0) as output:
        os.close(terminal)
        while b" left, qd_score" not in seen:
            seen += output.read(4096)
    assert re.search(rb"\r\d+/1000000 \|.*\| \d+:\d\d:\d\d left", seen)
    assert b"generation 0/" not in seen


@pytest.mark.slow
def test_the_wheel_runs_away_from_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True, timeout=120)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (tmp_path / "site/refqd_mpi/configs/task/ant_uni.yaml").unlink()  # To see whose are used.
    site = {"PYTHONPATH": str(tmp_path / "site")}
    result = run_job("--help", program=PROGRAM, env=site, cwd=tmp_path)
    assert "hopper_uni" in result.stdout and " ant_uni," not in result.stdout
    run_job(*small("ME", "hopper_uni"), "generations=1", program=PROGRAM, env=site, cwd=tmp_path)
