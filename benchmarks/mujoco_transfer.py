"""Whether elites trained on a mj_* task earn their `reeval` means in Gymnasium's own environment.

    python -m benchmarks.mujoco_transfer FOLDER mj_hopper_uni mj_halfcheetah_uni [key=value ...]

The settings go to the training, such as task.integrator=Euler; Gymnasium's side never changes.
Everything is kept in FOLDER, and the same command resumes.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import refqd_mpi
from refqd_mpi.analysis.study import Study
from refqd_mpi.tasks.mujoco.gymnasium_robots import ROBOTS

TRAINING = {
    "emitter": "ME",
    "network.mlp_hidden_layer_sizes": "[64,64]",
    "emitter.env_batch_size": "256",
    "emitter.iso_sigma": "0.01",
    "emitter.line_sigma": "0.1",
    "framework.n_centroids": "64",
    "task.random_starts": "true",
    "generations": "100",
}
TOLERANCE = 0.1


def command(ranks: int, *words: str) -> None:
    launcher = ["mpirun", "-n", str(ranks)] * (ranks > 1)
    job = subprocess.run([*launcher, sys.executable, "-m", "refqd_mpi", *words], stdout=sys.stderr)
    if job.returncode:
        sys.exit(job.returncode)


def play(policy: refqd_mpi.Policy, envs: Sequence[Any], first_seed: int) -> float:
    """Return the policy's mean return, over one episode in each environment."""
    observations = np.stack([env.reset(seed=first_seed + i)[0] for i, env in enumerate(envs)])
    running, total = np.ones(len(envs), bool), 0.0
    while running.any():
        actions = policy(observations)
        for i in np.flatnonzero(running).tolist():
            observations[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
            running[i], total = not (terminated or truncated), total + reward
    return total / len(envs)


def returns_in_gymnasium(run: refqd_mpi.Run, cells: np.ndarray, episodes: int) -> np.ndarray:
    """Return the mean returns of these cells' elites. Each is saved as soon as it is known."""
    path = run.path / f"gymnasium-{episodes}-generation-{run.archive['generation']}.npy"
    returns = np.load(path) if path.exists() else np.full(len(cells), np.nan)
    options = {"max_episode_steps": run.config["task.episode_len"]}
    if run.config["task.name"].endswith("_omni"):
        options["forward_reward_weight"] = 0
    envs = [
        gymnasium.make(ROBOTS[run.config["task.robot"]].env_id, **options) for _ in range(episodes)
    ]
    for place in np.flatnonzero(np.isnan(returns)):
        cell = int(cells[place])
        returns[place] = play(run.policy(cell=cell), envs, cell * episodes)
        np.save(unfinished := path.with_name("unfinished.npy"), returns)
        os.replace(unfinished, path)
    return returns


def agreement(returns: np.ndarray, reference: np.ndarray) -> str:
    near = np.abs(returns - reference) <= TOLERANCE * np.abs(reference)
    best = reference.argmax()
    return (
        f"mean {returns.mean():.1f}, ratio {returns.mean() / reference.mean():.3f}; "
        f"{near.mean():.0%} of the elites within {TOLERANCE:.0%}; the best {returns[best]:.1f}"
    )


def measure(task: str, settings: Sequence[str], options: argparse.Namespace) -> None:
    given = dict(word.split("=", 1) for word in settings)
    # A run is extended in its own folder.
    marks = sorted(f"{key}={value}" for key, value in given.items() if key != "generations")
    folder = options.folder / ",".join([task, *marks])
    words = (f"{key}={value}" for key, value in (TRAINING | given).items())
    command(options.ranks, f"task={task}", f"out={folder}", *words)

    # The second half of the episodes shows how far chance alone moves a mean.
    episodes = options.episodes
    study = folder / f"study-{2 * episodes}.npz"
    command(options.ranks, "reeval", str(folder), f"episodes={2 * episodes}", f"out={study}")
    (trials,) = Study.read(study).trials
    halves = trials.fitnesses[:, trials.filled].reshape(2, episodes, -1)
    reference, again = np.nanmean(halves, axis=1)

    returns = returns_in_gymnasium(refqd_mpi.load(folder), trials.filled, episodes)
    print(
        f"{folder.name}: {len(returns)} elites, {episodes} episodes each\n"
        f"  reeval:               mean {reference.mean():.1f}; the best {reference.max():.1f}\n"
        f"  in Gymnasium:         {agreement(returns, reference)}\n"
        f"  reeval, other starts: {agreement(again, reference)}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="+", help="tasks, and settings as key=value")
    parser.add_argument("--episodes", type=int, default=16, help="for each elite")
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_intermixed_args()
    settings = [word for word in options.words if "=" in word]
    for task in options.words:
        if task not in settings:
            measure(task, settings, options)


if __name__ == "__main__":
    main()
