"""Mirrors metrics.csv to Weights & Biases from another process, so that it cannot harm the run."""

import contextlib
import json
import logging
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from refqd_mpi.run.folder import RunFolder

log = logging.getLogger(__name__)

PATIENCE = 30.0
"""Seconds that the end of a run waits for wandb."""


def wandb_identity(config: dict[str, Any]) -> dict[str, Any]:
    """Return RefQD's project, id, name, tags and job type, as arguments of `wandb.init`."""

    def names(*groups: str) -> list[str]:
        return [config[group]["name"] for group in groups if group in config]

    parts = [*names("emitter", "network", "framework", "task"), config["code"], config["run"]]
    parts.append(str(config["seed"]))
    return {
        "project": "RefQD",
        "id": re.sub(r"[:;,#?/'\\%\s]", "_", ".".join(parts)),  # wandb forbids these.
        "name": " ".join(parts),
        "tags": names("task", "framework", "emitter", "network"),
        "job_type": config["typ"],
        "resume": None if config["resume"] == "overwrite" else "allow",
    }


def _start_client(folder: RunFolder, config: dict[str, Any], log_path: Path) -> Any:
    options = {**wandb_identity(config), "config": config, "dir": str(folder.path)}
    # -P keeps this package's modules from shadowing the client's imports.
    program = [sys.executable, "-P", str(Path(__file__).with_name("mirror_client.py"))]
    try:
        with log_path.open("ab") as output:
            return subprocess.Popen(
                [*program, str(folder.metrics_path), str(PATIENCE), json.dumps(options)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
    except OSError as error:
        log.warning("wandb cannot be started (%s); the run goes on without it", error)
        return None


@contextlib.contextmanager
def mirrored(folder: RunFolder, config: dict[str, Any]) -> Iterator[None]:
    """Follow the folder's metrics while the block runs, if the config asks for that."""
    log_path = folder.path / "wandb.log"
    client = _start_client(folder, config, log_path) if config["wandb"] else None
    if client is None:
        yield
        return
    with client.stdin:  # Closing it, which dying does too, tells the client to finish.
        yield
    try:
        problem = "failed" if client.wait(PATIENCE) else None
    except subprocess.TimeoutExpired:
        os.killpg(client.pid, signal.SIGKILL)
        client.wait()
        problem = f"did not finish within {PATIENCE:g} s"
    if problem:
        log.warning("wandb %s (see %s); metrics.csv is complete", problem, log_path)
