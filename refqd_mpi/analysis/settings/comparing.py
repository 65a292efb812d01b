"""The settings that `report` and `plot` share."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from refqd_mpi.common.settings import Described


def _columns(value: Any) -> Any:
    """Take `a`, `a,b` or `[a,b]`. No column has such marks in its name."""
    if isinstance(value, str):
        value = filter(None, (name.strip(" '\"") for name in value.strip("[]").split(",")))
    elif not isinstance(value, list | tuple):
        return value
    return tuple(dict.fromkeys(value))


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


NameTable = Annotated[str | dict[str, str], BeforeValidator(_path)]


class Comparing(Described):
    """Which scores are compared, and what things are called."""

    metric: Annotated[tuple[str, ...], BeforeValidator(_columns)] | None = None
    """One or more columns of metrics.csv, in place of the framework's main scores."""
    score: Literal["raw", "re-evaluated", "corrected"] | None = None
    """The version of an archive's scores to compare. By default it is the last that all have."""
    names: NameTable | None = None
    """Names for methods, tasks, metrics and descriptors, in the order in which to show them:
    '{ME: MAP-Elites, ant_uni: Ant}', or a YAML file of such pairs."""
