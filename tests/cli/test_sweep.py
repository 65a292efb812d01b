"""`sweep`, `status`, and the files that users write for them."""

import re
import shutil
import signal
import subprocess
import sys

import pytest

from refqd_mpi.cli import status, sweep
from refqd_mpi.cluster.local import local_launcher
from refqd_mpi.cluster.slurm import Site, Task, array_script, read_site
from refqd_mpi.common.errors import Refusal
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.composition import compose, validate
from refqd_mpi.job.sweep import expand
from refqd_mpi.run.retry import Retry
from tests.support.jobs import (
    ROOT,
    assert_same_run,
    count_rows,
    finish,
    replace,
    run_job,
    small,
    snapshot,
    started,
    wait_until,
)

PROGRAM = ("-m", "refqd_mpi")
SCONTROL = '[ "$1" = show ] && echo JobState=RUNNING || echo "$@"'


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(capsys, catalog, folder="logs"):
    capsys.readouterr()
    assert status.run([str(folder)], catalog) == 0
    return [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()[1:-2]]


def test_a_dry_run_lists_each_combination_in_a_folder_of_its_own(tmp_path, capsys):
    words = "task=ant_uni,hopper_uni seed=range(1,4) network.mlp_hidden_layer_sizes=[8,8],[4]"
    assert sweep.run([*words.split(), "dry_run=true"], Catalog()) == 0
    commands = capsys.readouterr().out.splitlines()
    assert len(set(commands)) == 12
    assert commands[-1].endswith("/normal,network.mlp_hidden_layer_sizes=[4]/3/cfg.yaml'")
    assert list(tmp_path.iterdir()) == []


def test_a_setting_applies_to_the_emitters_that_have_it(tmp_path, caplog):
    texts = {"emitter": "ME,PGA-ME,CMA-ME", "emitter.discount": "0.9,0.8", "task": "hopper_uni"}
    texts |= {"emitter.iso_sigma": "0.3", "network.mlp_hidden_layer_sizes": "[2]"}
    runs = [run.settings for run in expand(texts, tmp_path, Catalog())]
    found = [
        (x.emitter.name, x.run, *(getattr(x.emitter, k, None) for k in ("discount", "iso_sigma")))
        for x in runs
    ]
    assert found == [
        ("ME", "normal", None, 0.3),
        ("PGA-ME", "normal,emitter.discount=0.9", 0.9, 0.3),
        ("PGA-ME", "normal,emitter.discount=0.8", 0.8, 0.3),
        ("CMA-ME", "normal", None, None),
    ]
    assert caplog.messages == [
        "emitter.discount applies to PGA-ME, and is no setting of ME, CMA-ME",
        "emitter.iso_sigma applies to ME, PGA-ME, and is no setting of CMA-ME",
    ]


def test_a_list_may_hold_a_users_own_task(capsys):
    own = "tests.tasks.test_batched_functions:together"
    assert sweep.run([f"task={own},sphere", "dry_run=true"], Catalog()) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert own in first and "sphere" in second


def test_the_shipped_array_prints_its_script(tmp_path, capsys):
    text = (ROOT / "launch/array.sh").read_text().partition("refqd_mpi sweep")[2]
    words = [word.replace("launch/", f"{ROOT}/launch/") for word in text.split() if "=" in word]
    assert sweep.run([*words, "dry_run=true"], Catalog()) == 0
    script = capsys.readouterr().out
    for option in ("array=0-49%20", "ntasks=8", "signal=B:USR1@120", "time=04:00:00", "requeue"):
        assert f"\n#SBATCH --{option}\n" in script
    subprocess.run(["bash", "-n"], input=script, text=True, check=True, timeout=10)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("task=ant_uni,hoper_uni seed=1,2", "for seed=1 task=hoper_uni: unknown task"),
        ("emitter=PGA-ME,ME emitter.discont=0.9", "for emitter=PGA-ME: .* mean emitter.discount"),
        ("emitter=DNS,ME emitter.discount=0.9,0.8", "for emitter=DNS: unknown setting"),
        ("emitter.env_batch_size=8,1e9", "lower emitter.env_batch_size"),
        ("seed=1,2,1", "in the sweep twice"),
        ("seed=range(1,1000000000)", "from 1 to 1,000 runs"),
        ("resume=never", "needs resume=auto"),
        ("ranks=0", "ranks should be greater"),
        ("slurm=absent.yaml", "cannot read absent.yaml"),
    ],
)
def test_one_bad_run_refuses_the_whole_sweep(tmp_path, line, message):
    with pytest.raises(Refusal, match=message):
        sweep.run(line.split(), Catalog())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_local_sweep_stops_on_a_signal_and_later_runs_what_is_unfinished(tmp_path, capsys, train):
    words = ["sweep", *small("ME", "hopper_uni"), "seed=1,2", "ranks=2"]
    runs = tmp_path / "logs/hopper_uni/ME/ME/QDaxBrax-Normal/wang-refqd-icml24/normal"
    with started(*words, "generations=1e6", program=PROGRAM) as job:
        wait_until(lambda: count_rows(runs / "1") > 3)
        assert [row[1] for row in table(capsys, Catalog())] == ["running", "not started"]
        job.send_signal(signal.SIGTERM)
        assert finish(job, 60).returncode == 75
    end, first = count_rows(runs / "1") - 1, snapshot(runs / "1")
    result = run_job(*words, f"generations={end}", program=PROGRAM)
    assert "2 runs: 1 finished, 1 not started" in result.stdout
    assert snapshot(runs / "1") == first
    train(*small("ME", "hopper_uni"), "seed=2", f"generations={end}", "out=alone")
    assert_same_run(tmp_path / "alone", runs / "2")
    with pytest.raises(Refusal, match="overlap was false and is now true"):
        sweep.run([*words[1:], "overlap=true"], Catalog())


@pytest.fixture
def intel(tmp_path):
    """A folder with an mpirun that, like Intel's, is a script that neither traps nor execs."""
    (folder := tmp_path / "bin").mkdir()
    (folder / "mpiexec").symlink_to(shutil.which("bash"))
    for name, text in {"mpirun": f'{folder}/mpiexec "$@"\nexit $?', "scontrol": SCONTROL}.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    return folder


def test_a_local_sweep_takes_the_mpiexec_beside_mpirun(intel, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(intel.parent / "python"))
    monkeypatch.setenv("PATH", str(intel))
    assert local_launcher(2) == [str(intel / "mpiexec"), "-n", "2"]


@pytest.mark.parametrize("retry", [(), (sys.executable, *PROGRAM, "retry", "--")])
def test_a_warning_gets_past_a_launcher_that_is_a_script(tmp_path, intel, retry):
    ranks = "trap 'echo saved; exit 75' USR1; echo started; for i in {1..200}; do sleep 0.05; done"
    script = array_script(
        Site(launcher="mpirun"), "name", [Task(["-c", ranks], log := tmp_path / "log", retry)]
    )
    env = {"SLURM_ARRAY_TASK_ID": "0", "SLURM_JOB_ID": "7", "PATH": f"{intel}:/usr/bin:/bin"}
    with subprocess.Popen(["bash", "-c", script], env=env | {"PYTHONPATH": str(ROOT)}) as job:
        wait_until(lambda: log.exists() and log.read_text(), 60)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(20) == 75
    assert log.read_text() == "started\nsaved\nrequeue 7\n"


def test_a_sweep_does_not_take_a_launchers_word_that_a_run_has_finished(monkeypatch, capsys):
    monkeypatch.setattr(Retry, "run", lambda *_: 0)
    assert sweep.run(["task=arm", "seed=1,2"], Catalog()) == 1
    assert "2 of 2 runs failed" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["-m task=arm seed=1,2", "task=arm seed=1,2 --multirun"])
def test_hydras_multirun_points_to_sweep(line):
    with pytest.raises(Refusal, match="use the command sweep"):
        compose(line.split(), Catalog())


def test_status_shows_state_progress_score_and_time_left(tmp_path, capsys, train, catalog):
    for name in "abcd":
        train(*small("ME"), "generations=4", f"out=logs/{name}")
    for name in "bc":
        config = tmp_path / f"logs/{name}/cfg.yaml"
        config.write_text(config.read_text().replace("\ngenerations: 4", "\ngenerations: 3604"))
    steady = "".join(f"{100 * g},{2 * g}\n" for g in range(5))
    (tmp_path / "logs/b/metrics.csv").write_text(f"qd_score,total_time\n{steady}")
    (tmp_path / "logs/c/metrics.csv").write_text(f"qd_score,total_time\n{steady}500,10\n60")
    (tmp_path / "logs/d/cfg.yaml").write_text("seed: [")
    before = snapshot(tmp_path)
    a, b, c, d = table(capsys, catalog)
    assert a[:3] == ["a", "finished", "4/4"]
    assert b == ["b", "stopped", "4/3604", "qd_score 400.0", "2:00:00"]
    assert c == ["c", "interrupted", "5/3604", "qd_score 500.0", "2:00:00", "killed"]
    assert d[1] == "unreadable" and "cfg.yaml, line 1" in d[2]
    assert snapshot(tmp_path) == before
    with pytest.raises(Refusal, match="no run under"):
        status.run(["logs/a/checkpoints"], catalog)


def test_a_saved_config_reruns_its_run(tmp_path, train):
    train(*replace(small("Ref-PGA-ME"), "generations=2", "run='\"null\"'", "out=first"))
    train("config=first/cfg.yaml", "out=second")
    assert_same_run(tmp_path / "first", tmp_path / "second")
    first, second = ((tmp_path / name / "cfg.yaml").read_text() for name in ("first", "second"))
    assert first.replace("out: first", "out: second") == second


def test_a_saved_config_stays_with_its_folder_its_numerics_and_its_emitter(tmp_path, train):
    train(*small("ME"), "generations=1", "out=first")
    shutil.copytree("first", "copy")
    before = snapshot("first")
    train("config=copy/cfg.yaml", "generations=2", "chunk_size=null")
    assert (count_rows("copy"), snapshot("first")) == (3, before)
    assert "chunk_size: 5" in (tmp_path / "copy/cfg.yaml").read_text()
    with pytest.raises(Refusal, match="every setting of emitter=ME"):
        train("config=first/cfg.yaml", "emitter=PGA-ME", "out=other")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_as_people_save_it(tmp_path, encoding):
    text = "# Mine\r\ntask: ant_uni\r\nmax_time: 12:00:00\r\nemitter:\r\n  name: PGA-ME\r\n"
    text += "  replay_buffer_size: 1e5  # enough\r\nseed: 010\r\nrun: é\r\noverlap: True\r\n"
    (tmp_path / "my.yaml").write_bytes(text.encode(encoding))
    typed = "task=ant_uni max_time=12h emitter=PGA-ME emitter.replay_buffer_size=100000 run=é"
    one, other = (
        validate(compose(words, Catalog())).model_dump()
        for words in (["config=my.yaml"], [*typed.split(), "seed=10", "overlap=true"])
    )
    assert one == other


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nsead: 2", "my.yaml, line 2: unknown setting 'sead'"),
        ("seed: 1\nseed: 2", "line 2: seed is given twice"),
        ("\nemitter:\n  discount: 3", "line 3: emitter.discount should be less"),
        ("task:\n  robot: ant", "line 2: task.robot is walker2d and cannot be changed"),
        ("task: antuni", "line 1: unknown task"),
        ("task:\n\tname: ant_uni", "line 2"),
        ("seed=1", "'key: value'"),
        ("format_version: 2", "upgrade refqd_mpi"),
        ("a: &a {b: *a}", "more than 1000 settings"),
        ("#" * 300_000, "larger than"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "my.yaml").write_text(text)
    with pytest.raises(Refusal, match=re.escape(message)):
        compose(["config=my.yaml"], Catalog())


def test_a_site_file_keeps_its_text(tmp_path):
    text = "\ufeffranks: 4\nsetup: module load x\nsbatch:\n  time: 12:00:00\n  --mem_per_cpu: 2G\n"
    (tmp_path / "site.yaml").write_text(text + "  exclusive: true\n  contiguous: False\n")
    options = {"time": "12:00:00", "mem-per-cpu": "2G", "exclusive": None}
    assert read_site(tmp_path / "site.yaml") == Site(
        ranks=4, setup=["module load x"], sbatch=options
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("partition: cpu", "line 1: unknown setting 'partition'. Options of sbatch go under"),
        ("ranks: many", "line 1: ranks should be a whole number"),
        ("sbatch:\n  array: 1-9", "line 2: the sweep sets --array itself"),
        ('sbatch:\n  time: "1\\necho"', "line 2: time needs one line"),
        ("sbatch:\n  time: 02:00", "SLURM reads 30 as minutes"),
        ("sbatch:\n  a b: 1", "line 2: 'a b' is not the long name"),
    ],
)
def test_a_bad_site_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "site.yaml").write_text(text)
    with pytest.raises(Refusal, match=message):
        read_site(tmp_path / "site.yaml")


@pytest.mark.parametrize(
    ("launcher", "python", "said"),
    [("env", "/bin/echo", "env echo ran"), ("own", "/bin/echo", "ran"), ("env", "/absent", "ran")],
)
def test_retry_is_left_out_where_it_cannot_start_the_launcher(tmp_path, launcher, python, said):
    site, log = Site(launcher=launcher, setup=['own() { "$@"; }']), tmp_path / "log"
    script = array_script(site, "name", [Task(["echo", "ran"], log, [python])])
    env = {"SLURM_ARRAY_TASK_ID": "0", "PATH": "/usr/bin:/bin"}
    subprocess.run(["bash", "-c", script], env=env, check=True, timeout=10)
    assert log.read_text() == f"{said}\n"


def test_paths_stay_text_in_the_array_script(tmp_path):
    awkward = "$(touch made) `id` 'a' \"b\" ;; *"
    log = tmp_path / awkward
    script = array_script(
        Site(launcher="env"), "name", [Task(["false"], log), Task(["echo", awkward], log)]
    )
    env = {"SLURM_ARRAY_TASK_ID": "1", "PATH": "/usr/bin:/bin"}
    subprocess.run(["bash", "-c", script], env=env, check=True, timeout=10)
    assert snapshot(tmp_path) == {log: f"{awkward}\n".encode()}
