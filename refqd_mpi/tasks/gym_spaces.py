"""A Gymnasium environment's spaces, and the conversions to and from a policy's flat arrays."""

from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.spaces import Misfit, Space, to_bounds

_WAYS_OUT = {
    "observation": "gymnasium.wrappers.FilterObservation or TransformObservation",
    "action": "gymnasium.wrappers.TransformAction",
}


class Spaces(NamedTuple):
    """Gymnasium's own two spaces. One that is no Box or Discrete also has a `Space`."""

    observation: Any
    action: Any
    composite_observation: Space | None = None
    composite_action: Space | None = None
    resized: tuple[int, int] | None = None

    @staticmethod
    def of(env: Any, name: str) -> "Spaces":
        """Return an environment's spaces, or raise a `Refusal` if they are not supported."""
        own = (env.observation_space, env.action_space)
        if any(type(space).__module__.startswith("gym.") for space in own):
            raise Refusal(f"task={name} has spaces of the old package gym; use gymnasium's")
        return Spaces(
            *own, _composite(name, "observation", own[0]), _composite(name, "action", own[1])
        )

    @property
    def discrete_observations(self) -> bool:
        """Whether the observation space is Discrete."""
        return not self.composite_observation and hasattr(self.observation, "n")

    @property
    def observation_shape(self) -> tuple[int, ...]:
        """The shape that a policy sees: after resizing, and one-hot for a Discrete space."""
        space = self.observation
        if self.composite_observation:
            return (self.composite_observation.size,)
        if self.resized:
            return (*self.resized, *space.shape[2:])
        return (int(space.n),) if self.discrete_observations else tuple(space.shape) or (1,)

    @property
    def observation_dtype(self) -> type:
        """The type that a policy sees: bytes for images, and otherwise float32."""
        is_bytes = not self.composite_observation and self.observation.dtype == np.uint8
        return np.uint8 if is_bytes and len(self.observation.shape) > 1 else np.float32

    @property
    def discrete_actions(self) -> bool:
        """Whether the action space is Discrete."""
        return not self.composite_action and hasattr(self.action, "n")

    @property
    def action_size(self) -> int:
        """The number of a policy's outputs."""
        if self.composite_action:
            return self.composite_action.size
        return int(self.action.n) if self.discrete_actions else self.action.low.size

    def flatten_observations(self, observations: Any) -> np.ndarray:
        """Turn n observations into a policy's (n, size) inputs. Composite ones are flat already."""
        space = self.observation
        if self.discrete_observations:
            offsets = np.array(observations)[:, None] - space.start
            return (offsets == np.arange(space.n)).astype(np.float32)
        if self.resized:
            from PIL import Image

            size, method = self.resized[::-1], Image.Resampling.BOX
            observations = [Image.fromarray(x).resize(size, method) for x in observations]
        return np.array(observations, self.observation_dtype).reshape(len(observations), -1)

    def episode(self, observations: np.ndarray, actions: np.ndarray) -> tuple[Any, Any]:
        """Turn a policy's (steps, ...) inputs and actions into new arrays in the spaces' own form.

        Images stay resized.
        """
        if self.composite_observation:
            seen = self.composite_observation.observations(observations)
        elif self.discrete_observations:
            seen = observations.argmax(axis=1) + self.observation.start
        else:
            seen = np.array(observations.reshape(-1, *self.observation_shape))
        space = self.composite_action
        return seen, space.actions(actions) if space else np.array(self.env_actions(actions))

    def layout(self) -> dict[str, np.ndarray]:
        """Return a Box's bounds and a Discrete's start as plain arrays, to store with a policy."""
        arrays = {}
        if self.discrete_observations:
            arrays["observation_start"] = np.array(self.observation.start)
        if self.discrete_actions:
            arrays["action_start"] = np.array(self.action.start)
        elif not self.composite_action:
            arrays |= {"action_low": self.action.low, "action_high": self.action.high}
        return arrays

    def env_actions(self, actions: np.ndarray) -> Any:
        """Turn n actions of a policy into those that the environment's `step` takes."""
        space = self.action
        if self.composite_action:
            return self.composite_action.each_action(actions)
        if self.discrete_actions:
            return (actions + space.start).tolist()
        return to_bounds(actions, space.low, space.high)


def _composite(name: str, role: str, own: Any) -> Space | None:
    """Check the observation's or the action's space. Return None if it is a Box or a Discrete."""
    try:
        space = _described(own, role == "action", "")
    except Misfit as misfit:
        raise Refusal(
            f"task={name}: the {role} space {misfit}. Define a refqd_mpi.GymTask whose env "
            f"changes that, as with {_WAYS_OUT[role]}"
        ) from None
    if space.kind in ("Box", "Discrete"):
        return None
    if not space.size:
        raise Refusal(f"task={name}: the {role} space is empty")
    return space


def _described(own: Any, is_action: bool, path: str) -> Space:
    from gymnasium import spaces

    if isinstance(own, spaces.Dict | spaces.Tuple):
        items = own.spaces.items() if isinstance(own, spaces.Dict) else enumerate(own.spaces)
        parts = {key: _described(part, is_action, f"{path}[{key!r}]") for key, part in items}
        if isinstance(own, spaces.Dict):
            return Space.of_dict(parts.items())
        return Space("Tuple", tuple(parts.values()))
    has = f"has {own!r:.100} at {path}" if path else f"is {own!r:.100}"
    if isinstance(own, spaces.Sequence | spaces.Graph | spaces.Text | spaces.OneOf):
        raise Misfit(f"{has}, whose values have no fixed size, and a policy needs one")
    kinds = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")
    kind: Any = next((x for x in kinds if isinstance(own, getattr(spaces, x))), None)
    if not kind:
        raise Misfit(f"{has}, which is none of Dict, Tuple, {', '.join(kinds)}")
    fields = {}
    if kind.endswith("Discrete"):
        fields = {"counts": own.n if kind == "Discrete" else own.nvec, "starts": own.start}
    elif kind == "Box" and is_action:
        if not (own.is_bounded() and own.dtype.kind == "f"):
            raise Misfit(f"{has}, and a Box must be bounded floats")
        fields = {"low": own.low, "high": own.high}
    flat: Any = {name: tuple(np.ravel(values).tolist()) for name, values in fields.items()}
    return Space(kind, shape=tuple(map(int, own.shape)), dtype=own.dtype.name, **flat)
