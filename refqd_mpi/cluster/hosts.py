"""Rewrites a launcher's command line for some of its hosts."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from refqd_mpi.cluster.launcher import LAUNCHERS


class _Options(NamedTuple):
    """A launcher's spellings, without their dashes."""

    ranks: tuple[str, ...]
    host_list: tuple[str, ...]
    host_file: tuple[str, ...]


_OPTIONS = {
    "MPICH": _Options(("n", "np"), ("hosts", "host", "hostlist"), ("f", "hostfile", "machinefile")),
    "Open MPI": _Options(("n", "np", "c"), ("host", "H"), ("hostfile", "machinefile")),
    "srun": _Options(("n", "ntasks"), ("w", "nodelist"), ("F", "nodefile")),
}
_SRUN_NODES = ("N", "nodes")


class Hosts:
    """The hosts of a launch command, by the names that its launcher knows them by.

    There are none if the command cannot be rewritten: a script, a launch of several programs, or
    an `srun` that asks for an allocation of its own.
    """

    def __init__(
        self, command: Sequence[str], launcher: str | None, ranks: Mapping[str, int], cwd: Path
    ) -> None:
        """`ranks` is how many ran on each host, which serves if the command names no hosts."""
        self._launcher = launcher
        self._entries: list[str] = []
        self._is_file = False
        programs = ("srun",) if launcher == "srun" else LAUNCHERS
        found = (i for i, word in enumerate(command) if Path(word).name.startswith(programs))
        at = next(found, None)
        if at is None or launcher not in _OPTIONS or ":" in command:
            return
        if launcher == "srun" and "SLURM_JOB_ID" not in os.environ:
            return
        self._before, self._after = list(command[: at + 1]), list(command[at + 1 :])
        options, size = _OPTIONS[launcher], str(sum(ranks.values()))
        self._take(options.ranks, lambda value: value == size)  # Not the -n of, say, nice.
        lists = []
        while (listed := self._take(options.host_list, bool)) is not None:
            lists.append(listed)
        file = self._take(options.host_file, lambda value: (cwd / value).is_file())
        if launcher == "srun":
            self._take(_SRUN_NODES, lambda value: value[:1].isdecimal())
            self._entries = list(ranks)
        elif lists:
            self._entries = ",".join(lists).split(",")
        elif file:
            lines = (cwd / file).read_text(errors="replace").splitlines()
            self._entries = [text for line in lines if (text := line.partition("#")[0].strip())]
            self._is_file = True
        else:
            self._entries = [f"{host}:{count}" for host, count in ranks.items()]

    @property
    def names(self) -> list[str]:
        """Each host once, in the command's order."""
        return list(dict.fromkeys(map(_name, self._entries)))

    def command(self, names: Sequence[str], ranks: int, folder: Path) -> list[str]:
        """Return the command for so many ranks on these hosts. A host file goes into `folder`."""
        entries = [entry for entry in self._entries if _name(entry) in names]
        if self._launcher == "srun":
            where = [f"--nodelist={','.join(entries)}", f"--nodes={len(entries)}"]
        elif self._is_file:
            (folder / "hosts").write_text("".join(f"{entry}\n" for entry in entries))
            where = ["-machinefile", str(folder / "hosts")]
        else:
            where = ["-hosts" if self._launcher == "MPICH" else "--host", ",".join(entries)]
        return [*self._before, *where, "-n", str(ranks), *self._after]

    def _take(self, names: Sequence[str], fits: Callable[[str], bool]) -> str | None:
        """Remove the first of these options whose value `fits`, and return that value."""
        for start, end, name, value in self._options():
            if name in names and fits(value):
                del self._after[start:end]
                return value
        return None

    def _options(self) -> Iterator[tuple[int, int, str, str]]:
        """Yield the span, name and value of all that may be an option with a value."""
        for index, word in enumerate(self._after):
            joined = re.fullmatch(r"--?([\w-]+)=(.*)", word)
            if self._launcher == "srun":
                joined = joined or re.fullmatch(r"-(\w)(.+)", word)
            if joined:
                yield index, index + 1, joined[1], joined[2]
            elif word.startswith("-") and index + 1 < len(self._after):
                yield index, index + 2, word.lstrip("-"), self._after[index + 1]


def _name(entry: str) -> str:
    """Return the host of `node:4` or `node slots=4`."""
    return re.split(r"[:\s]", entry)[0]
