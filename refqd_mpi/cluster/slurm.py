"""Submitting a SLURM job array, and asking what is still in the queue."""

import getpass
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from refqd_mpi.cluster.mpi import srun_protocol
from refqd_mpi.common.errors import Refusal, nearest
from refqd_mpi.common.paths import start_folder
from refqd_mpi.common.settings import Count, Duration, Settings, explain
from refqd_mpi.common.yaml_files import Entry, read_entries

# From the user's environment these would override the script, or hide tasks from squeue.
_MISLEADING = re.compile(r"SQUEUE_.*|SBATCH_(JOB_NAME|ARRAY_INX|SIGNAL|NO_REQUEUE|OPEN_MODE|WAIT)")
_OURS = ("array", "chdir", "job-name", "no-requeue", "ntasks", "open-mode", "requeue", "signal")
_RUN_WITH_RESTARTS = """\
run_with_restarts() {
  # retry cannot start a shell function, nor run if Python is only in the launcher's container.
  [[ -x ${retry[0]:-} && $(type -t "$1") == file ]] || retry=()
  run_with_requeue "${retry[@]}" "$@"
}"""


class Site(Settings):
    """A site file: how runs are submitted on one cluster."""

    ranks: Count = 1
    parallel: Count | None = None
    warning: Duration = pydantic.Field(120, ge=1, le=65535)
    launcher: str | None = None
    setup: list[str] = pydantic.Field([])
    sbatch: dict[str, str | None] = pydantic.Field({})


def read_site(path: Path) -> Site:
    """Return a site file's settings, or raise a `Refusal` that names the wrong line."""
    values: dict[str, Any] = {"sbatch": {}}
    entries = read_entries(path)
    for key, entry in entries.items():
        if key.startswith("sbatch."):
            name = _option_name(key.removeprefix("sbatch."), entry)
            if str(entry.value).lower() != "false":
                values["sbatch"][name] = None if str(entry.value).lower() == "true" else entry.value
        elif key not in Site.model_fields:
            guess = nearest(key, Site.model_fields)
            hint = f"Did you mean {guess}?" if guess else "Options of sbatch go under 'sbatch:'"
            raise Refusal(f"{entry.where}: unknown setting {key!r}. {hint}")
        elif entry.value is not None:
            is_one_line = key == "setup" and isinstance(entry.value, str)
            values[key] = [entry.value] if is_one_line else entry.value
    try:
        site = Site.model_validate(values)
    except pydantic.ValidationError as error:
        key, message = explain(error)
        raise Refusal(f"{entries[key].where if key in entries else path}: {message}") from None
    if 0 < _seconds(site.sbatch.get("time") or "") <= site.warning:
        raise Refusal(
            f"{path}: the warning of {site.warning:g} s comes before a job of time "
            f"{site.sbatch['time']} has begun (SLURM reads 30 as minutes, and 2:00 as 2 minutes)"
        )
    return site


def _seconds(limit: str) -> int:
    """Return a time limit of less than a day in seconds, and 0 for any other."""
    if not re.fullmatch(r"\d+(:\d+){0,2}", limit):
        return 0
    parts = list(map(int, limit.split(":")))
    units = {1: (60,), 2: (60, 1), 3: (3600, 60, 1)}[len(parts)]
    return sum(part * unit for part, unit in zip(parts, units, strict=True))


def _option_name(key: str, entry: Entry) -> str:
    name = key.lstrip("-").replace("_", "-").lower()
    if not re.fullmatch(r"[a-z][a-z-]+", name):
        raise Refusal(f"{entry.where}: {key!r} is not the long name of an option of sbatch")
    if name in _OURS:
        raise Refusal(
            f"{entry.where}: the sweep sets --{name} itself; see ranks, parallel, warning"
        )
    if name in ("cluster", "clusters"):
        raise Refusal(f"{entry.where}: set SLURM_CLUSTERS instead, so that squeue looks there too")
    if not isinstance(entry.value, str) or not entry.value.isprintable():
        raise Refusal(f"{entry.where}: {key} needs one line of text, or true for a bare flag")
    return name


class Task(NamedTuple):
    """One task of a job array."""

    command: Sequence[str]
    log: Path
    retry: Sequence[str] = ()
    """The words that go before the launcher."""


def array_script(site: Site, name: str, tasks: Sequence[Task]) -> str:
    """Return a script that runs each task's command under the site's launcher."""
    options = {
        "job-name": name,
        "array": f"0-{len(tasks) - 1}" + (f"%{site.parallel}" if site.parallel else ""),
        "ntasks": str(site.ranks),
        "requeue": None,
        "signal": f"B:USR1@{round(site.warning)}",
        "open-mode": "append",
        # The job then outlives a node. With another launcher, SLURM requeues it instead.
        **({} if site.launcher else {"no-kill": None}),
        **site.sbatch,
    }
    # Without --kill-on-bad-exit, the other ranks would wait for one that was killed.
    launcher = site.launcher or f"srun --mpi={srun_protocol()} --kill-on-bad-exit"
    if "cpus-per-task" in options and not site.launcher:  # Some versions of srun do not inherit it.
        launcher += ' --cpus-per-task="$SLURM_CPUS_PER_TASK"'
    cases = (
        f"  {index}) log={shlex.quote(str(log))} command=({shlex.join(command)}) "
        f"retry=({shlex.join(retry)}) ;;"
        for index, (command, log, retry) in enumerate(tasks)
    )
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH --{key}{_option_value(value)}" for key, value in options.items()),
        "",
        Path(__file__).with_name("requeue.sh").read_text(encoding="utf-8"),
        "case $SLURM_ARRAY_TASK_ID in",
        *cases,
        "esac",
        'exec >>"$log" 2>&1',
        f"cd {shlex.quote(str(start_folder()))} || exit 1",
        "set -e",
        *site.setup,
        "set +e",
        _RUN_WITH_RESTARTS,
        f'run_with_restarts {launcher.strip()} "${{command[@]}}"',
    ]
    return "\n".join(lines) + "\n"


def _option_value(value: str | None) -> str:
    if value is None:
        return ""
    plain = re.fullmatch(r"[\w@%:,./+-]+", value)
    return f"={value}" if plain else '="' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def check_script(script: str) -> None:
    """Have SLURM say, without submitting, whether it would take the script."""
    _ask(["sbatch", "--test-only"], input=script)


def submit(script: Path) -> str:
    """Return the new array's job id. SLURM's own messages go to files beside the script."""
    return _ask(["sbatch", "--parsable", script.name], cwd=script.parent).strip().split(";")[0]


def queued_tasks() -> set[tuple[str, int]]:
    """Return the (job name, array index) of the user's tasks that are waiting or running."""
    if not shutil.which("squeue"):  # A folder from a cluster, on a machine without SLURM.
        return set()
    listing = _ask(
        ["squeue", "--all", "--noheader", "--array", "--user", getpass.getuser(), "-o", "%K %j"]
    )
    rows = (line.strip().partition(" ") for line in listing.splitlines())
    return {(name, int(index)) for index, _, name in rows if index.isdecimal()}


def _ask(command: list[str], **options: Any) -> str:
    options["env"] = {k: v for k, v in os.environ.items() if not _MISLEADING.fullmatch(k)}
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    except FileNotFoundError:
        raise Refusal(f"{command[0]} was not found: run this where SLURM's commands are") from None
    except subprocess.TimeoutExpired:
        raise Refusal(f"{command[0]} gave no answer in two minutes") from None
    if answer.returncode != 0:
        raise Refusal(f"{command[0]} failed: {' '.join(answer.stderr.split())}")
    return str(answer.stdout)
