"""`doctor`'s trial of a robot's physics: random actions must not blow it up."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from refqd_mpi.common import randomness
from refqd_mpi.job.trial import Finding
from refqd_mpi.rollout.engines import Engine, XlaEngine
from refqd_mpi.tasks.base import JaxTask
from refqd_mpi.tasks.speeds import Speedometer

_EPISODES, _MOST_STEPS = 16, 1000
_HOLDS = (1, 3, 10, 50)
"""The steps for which episodes keep an action. Jitter alone would never reach a joint's limit."""
_OVERTIME = 10
"""The steps played past an episode's end, as a fall often ends it before a blow-up has grown."""
_SUSPECT = 0.03
"""The share of the limit that earns a note, since an instability may level off below the limit."""


class RandomStep(NamedTuple):
    """One step of several episodes. All arrays have the episode first."""

    before: Any
    actions: np.ndarray
    after: Any
    taken: np.ndarray
    """Flags for the episodes that took it. The others' states mean nothing."""


def random_steps(
    task: JaxTask, engine: Engine, episodes: int = _EPISODES, overtime: int = 0
) -> Iterator[RandomStep]:
    """Play seeded random actions, for `overtime` more steps where the task ends an episode."""
    dynamics = engine.dynamics if isinstance(engine, XlaEngine) else task.dynamics()
    structure = jax.tree.structure(jax.eval_shape(dynamics.reset, jax.random.key(0))[0])

    def as_tasks(state: Any) -> Any:
        if engine.batch_axis == 0:
            return state
        return jax.tree.unflatten(structure, [np.moveaxis(np.asarray(x), -1, 0) for x in state])

    rng, advance = np.random.default_rng(0), jax.jit(engine.advance)
    stats, state = jax.jit(engine.start)(randomness.keys(0, "trial", 0, episodes))
    actions, holds = np.zeros((episodes, task.spec.action_size)), np.resize(_HOLDS, (episodes, 1))
    late, before = np.zeros(episodes, int), as_tasks(state)
    for step in range(min(task.episode_len, _MOST_STEPS)):
        late += (late > 0) | ~np.asarray(stats.running)
        if not (taken := np.asarray(stats.finite) & (late <= overtime)).any():
            break
        drawn = np.clip(rng.normal(size=actions.shape), -1, 1)  # Policies often saturate too.
        actions = np.where(step % holds == 0, drawn, actions).astype(np.float32)
        stats, state = advance(stats._replace(running=taken), state, actions)
        yield RandomStep(before, actions, before := as_tasks(state), taken)


def try_physics(task: JaxTask, engine: Engine, speedometer: Speedometer) -> Finding:
    """Return whether random actions blow the simulation up, with the part and what to try."""
    read = jax.jit(speedometer.read)
    speeds = np.array(
        [
            np.where(step.taken[:, None], read(step.after), 0)
            for step in random_steps(task, engine, overtime=_OVERTIME)
        ]
        or np.zeros((1, _EPISODES, len(speedometer.parts)))
    )
    is_blown = ~(speeds <= speedometer.limit).all(axis=2)

    def fastest(among: np.ndarray) -> str:
        highest = among.reshape(-1, len(speedometer.parts)).max(axis=0)
        return f"{speedometer.parts[highest.argmax()]} reached {highest.max():.3g} m/s or rad/s"

    if not is_blown.any():
        text = f"in {_EPISODES} episodes of random actions; at most, {fastest(speeds)}"
        if speeds.max() <= _SUSPECT * speedometer.limit:
            return Finding("ok", "physics", f"stable {text}")
        doubt = f"if the robot cannot be that fast, the simulation is unstable: {speedometer.cure}"
        return Finding("note", "physics", f"no blow-up {text}; {doubt}")
    step, episode = np.argwhere(is_blown)[0]
    what = fastest(speeds[step, episode])
    if not np.isfinite(speeds[step, episode]).all():
        what = "the state overflowed or became NaN"
    if step:  # By now it has spread from the part where it began.
        what += f", after {fastest(speeds[step - 1, episode])} in the step before"
    count = f"random actions blow up {is_blown.any(axis=0).sum()} of {_EPISODES} episodes"
    return Finding("FAIL", "physics", f"{count}: in step {step + 1}, {what}; {speedometer.cure}")
