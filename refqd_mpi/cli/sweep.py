"""`sweep`: one run for each combination of values, here or as a SLURM job array."""

import functools
import shlex
import sys
import uuid
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from refqd_mpi.cli.sweep_settings import SweepSettings
from refqd_mpi.cluster import slurm
from refqd_mpi.cluster.launcher import launched_size
from refqd_mpi.cluster.local import local_launcher
from refqd_mpi.cluster.placement import place
from refqd_mpi.cluster.resources import Resources, survey
from refqd_mpi.cluster.signals import StopSignals
from refqd_mpi.common.errors import Exit, Refusal
from refqd_mpi.common.files import replace_text
from refqd_mpi.common.paths import anchored
from refqd_mpi.common.text import plural
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.words import command_settings, split_words
from refqd_mpi.job.console import log
from refqd_mpi.job.plan import plan_run
from refqd_mpi.job.sweep import expand
from refqd_mpi.run.folder import write_config
from refqd_mpi.run.lock import WriterLock
from refqd_mpi.run.loop import Run
from refqd_mpi.run.retry import Retry, RetrySettings
from refqd_mpi.run.status import State, record_job, standing_of

_LEFT_ALONE = ("finished", "running", "queued")


def run(words: Sequence[str], catalog: Catalog) -> Exit:
    """Check every run of the sweep, then start or submit those that still need it."""
    if launched_size() > 1:
        raise Refusal("start sweep without a launcher; ranks=N gives each run N ranks")
    texts = split_words(words, catalog)
    settings = command_settings(texts, SweepSettings)
    texts = {key: text for key, text in texts.items() if key not in SweepSettings.model_fields}
    root = Path(anchored(settings.out))
    site = slurm.read_site(anchored(settings.slurm)) if settings.slurm else None
    if site and settings.ranks:
        site = site.model_copy(update={"ranks": settings.ranks})
    local_ranks = 1 if site else settings.ranks or 1
    launcher = local_launcher(local_ranks)
    runs = expand(texts, root, catalog)

    here = [survey()] * local_ranks
    states = _states(runs)
    for run, state in zip(runs, states, strict=True):
        _check(run, here, runs_here=site is None and state != "finished")
        if state in ("running", "queued") and run.folder.read_config() != _frozen(run):
            log.warning(
                "%s is %s with its earlier settings; sweep again later", run.folder.path, state
            )
    summary = ", ".join(f"{count} {state}" for state, count in Counter(states).items())
    print(f"{plural(len(runs), 'run')}: {summary}", file=sys.stderr if settings.dry_run else None)
    to_do = [run for run, state in zip(runs, states, strict=True) if state not in _LEFT_ALONE]
    if not to_do:
        return Exit.FINISHED
    if site is None:
        return _run_here(to_do, launcher, settings)
    return _submit(to_do, site, root / "sweeps", settings)


def _states(runs: Sequence[Run]) -> list[State]:
    queue = functools.cache(slurm.queued_tasks)
    return [standing_of(run.folder, run.target, queue).state for run in runs]


def _frozen(run: Run) -> dict[str, Any]:
    """Return the run's settings in full, so that no later edit of a config file reaches it."""
    return run.settings.model_dump(mode="json")


def _check(run: Run, here: Sequence[Resources], runs_here: bool) -> None:
    """Refuse now what the run would refuse later, as far as this machine can tell."""
    run.checkpoint = run.folder.inspect(run.settings, whole=False)
    plan, nodes = plan_run(run, here), [range(len(here))]
    if runs_here:
        place(plan.numerics["device"], nodes, here)
        plan.check_memory(nodes, here)


def _freeze(runs: Sequence[Run]) -> None:
    for run in runs:
        run.folder.claim()
        write_config(run.folder.config_path, _frozen(run))
        run.folder.lock.release()


def _command(config: Path) -> list[str]:
    # With resume=auto, so that no RESUME in the environment keeps a requeued run from going on.
    return [sys.executable, "-m", "refqd_mpi", "resume=auto", f"config={config}"]


def _retry_command(run: Run, restarts: int) -> list[str]:
    """Return the words that go before the launcher. All of a run's nodes can see its folder."""
    settings = [f"restarts={restarts}", f"scratch={run.folder.path!s}"]
    return [sys.executable, "-m", "refqd_mpi", "retry", *settings, "--"]


def _run_here(runs: Sequence[Run], launcher: Sequence[str], settings: SweepSettings) -> Exit:
    commands = [[*launcher, *_command(run.folder.config_path)] for run in runs]
    if settings.dry_run:
        for run, command in zip(runs, commands, strict=True):
            print(shlex.join([*_retry_command(run, settings.restarts), *command]))
        return Exit.FINISHED
    _freeze(runs)
    outcomes = []
    signals = StopSignals()
    for number, (run, command) in enumerate(zip(runs, commands, strict=True), start=1):
        print(f"\nrun {number} of {len(runs)}", flush=True)
        limits = RetrySettings(restarts=settings.restarts, scratch=str(run.folder.path))
        outcomes.append(_outcome(run, Retry(command, limits, signals).run()))
        if signals.received:
            return Exit.STOPPED
    if failed := outcomes.count(Exit.FAILED):
        print(f"error: {failed} of {len(runs)} runs failed; status shows which", file=sys.stderr)
        return Exit.FAILED
    return max(outcomes)


def _outcome(run: Run, status: int) -> Exit:
    """A launcher may report 0 for ranks that it has killed, so the folder must bear that out."""
    if status == Exit.FINISHED and standing_of(run.folder, run.target, set).state == "finished":
        return Exit.FINISHED
    return Exit.STOPPED if status == Exit.STOPPED else Exit.FAILED


def _submit(runs: Sequence[Run], site: slurm.Site, sweeps: Path, settings: SweepSettings) -> Exit:
    name = f"refqd-{uuid.uuid4().hex[:8]}"
    # Copies for the tasks, since a start by hand in the meantime would rewrite a cfg.yaml.
    configs = {sweeps / name / f"{index}.yaml": run for index, run in enumerate(runs)}
    tasks = [
        slurm.Task(_command(config), run.folder.log_path, _retry_command(run, settings.restarts))
        for config, run in configs.items()
    ]
    script, script_path = slurm.array_script(site, name, tasks), sweeps / name / "array.sh"
    if settings.dry_run:
        print(script, end="")
        return Exit.FINISHED
    slurm.check_script(script)
    sweeps.mkdir(parents=True, exist_ok=True)
    lock = WriterLock(sweeps / ".lock")
    try:
        if not lock.acquire() or set(_states(runs)) & set(_LEFT_ALONE):
            raise Refusal(f"another sweep is submitting to {sweeps.parent}; run this one again")
        _freeze(runs)
        script_path.parent.mkdir()
        for index, (config, run) in enumerate(configs.items()):
            write_config(config, _frozen(run))
            record_job(run.folder, name, index)  # First, so that no kill leaves a task unrecorded.
        replace_text(script_path, script)
        job = slurm.submit(script_path)
    finally:
        lock.release()
    print(f"submitted {plural(len(runs), 'run')} as job array {job}, from {script_path}")
    return Exit.FINISHED
