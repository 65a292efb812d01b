"""The state of a Gymnasium environment as bytes, for the families whose state is known.

Gymnasium has no call for this, and pickling most environments only makes new ones.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_WORD = 2**64
_MOST_CARDS = 22
"""A hand of Blackjack with so many is bust."""


class Saver(NamedTuple):
    """Reads and writes the state of one family of environments."""

    read: Callable[[Any], Any]
    """Gives an unwrapped environment's state as numbers, always as many."""
    write: Callable[[Any, np.ndarray], None]


def _read_classic(env: Any) -> Any:
    # Some keep float32, and then compute in it.
    return np.append(env.state, getattr(env.state, "dtype", None) == np.float32)


def _write_classic(env: Any, values: np.ndarray) -> None:
    env.state = values[:-1].astype(np.float32 if values[-1] else np.float64)


def _read_toy(env: Any) -> Any:
    return [env.s, getattr(env, "fickle_step", False)]


def _write_toy(env: Any, values: np.ndarray) -> None:
    env.s, env.fickle_step = int(values[0]), bool(values[1])


def _read_hands(env: Any) -> Any:
    return np.concatenate([np.pad(x, (0, _MOST_CARDS - len(x))) for x in (env.player, env.dealer)])


def _write_hands(env: Any, values: np.ndarray) -> None:
    env.player, env.dealer = (hand[hand > 0].astype(int).tolist() for hand in np.split(values, 2))


def _mujoco_arrays(env: Any) -> list[np.ndarray]:
    # The ant and the humanoids read the last two before a step, as the step before left them.
    names = ("qpos", "qvel", "act", "qacc_warmstart", "ctrl", "xpos", "xipos")
    return [getattr(env.data, name).reshape(-1) for name in names]


def _write_mujoco(env: Any, values: np.ndarray) -> None:
    for array in _mujoco_arrays(env):
        array[:], values = np.split(values, [len(array)])


_SAVERS = {
    "gymnasium.envs.classic_control": Saver(_read_classic, _write_classic),
    "gymnasium.envs.toy_text": Saver(_read_toy, _write_toy),
    "gymnasium.envs.toy_text.blackjack": Saver(_read_hands, _write_hands),
    "gymnasium.envs.mujoco": Saver(lambda env: np.concatenate(_mujoco_arrays(env)), _write_mujoco),
}


def saver_for(env: Any) -> Saver | None:
    """Return an environment's saver. A subclass or a wrapper may hold more state, so gets None."""
    module = type(env.unwrapped).__module__
    is_plain = env is env.unwrapped or (
        type(env).__name__ == "OrderEnforcing" and env.env is env.unwrapped
    )
    return _SAVERS.get(module, _SAVERS.get(module.rpartition(".")[0])) if is_plain else None


def save_state(env: Any) -> np.ndarray:
    """Return an environment's random generator and its state, as a vector of bytes."""
    saver, generator = saver_for(env), env.unwrapped.np_random.bit_generator.state
    assert saver is not None
    words = [half for whole in generator["state"].values() for half in divmod(whole, _WORD)]
    words += [generator["has_uint32"], generator["uinteger"]]
    parts = (np.array(words, "<u8"), np.array(saver.read(env.unwrapped), "<f8"))
    return np.concatenate([part.view(np.uint8) for part in parts])


def load_state(env: Any, state: np.ndarray) -> None:
    """Put what `save_state` returned into an environment, which must have been reset."""
    saver, words = saver_for(env), state[:48].copy().view("<u8").tolist()
    assert saver is not None
    env.unwrapped.np_random.bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": words[0] * _WORD + words[1], "inc": words[2] * _WORD + words[3]},
        "has_uint32": words[4],
        "uinteger": words[5],
    }
    saver.write(env.unwrapped, state[48:].copy().view("<f8"))
