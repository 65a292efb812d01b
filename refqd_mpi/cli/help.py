"""`--help`."""

import json
import pkgutil
import textwrap
import typing
from collections.abc import Iterator
from typing import Any, Literal

from refqd_mpi.cli.commands import COMMANDS
from refqd_mpi.config.catalog import Catalog

_WIDTH, _INDENT = 88, 26
_TEXT = """\
usage: [mpirun -n RANKS] python -m refqd_mpi [COMMAND] [key=value ...]

Quality-diversity training on any number of MPI ranks, with the same result on all.

commands, each with its own --help:
{commands}

{choices}
your own:   task=MODULE:NAME, emitter=MODULE:NAME, network=MODULE:NAME (docs/own-*.md)

common settings, with their defaults (docs/settings.md has them all):
  task=walker2d_uni  emitter=Ref-PGA-ME  framework=ME  seed=1, or [1,2,3]
  generations=null   stop after this many, in place of task.total_steps
  max_time=null      stop and save after this long: 90, 15m, 02:00:00
  out=null           the run folder, by default under logs/
  typ=main           or dry, to print the sizes to expect; or time
  resume=auto        or never, must
  engine=auto        or simd, xla, mujoco, cuda
  device=auto        or cpu, gpu, learner_gpu
  overlap=false      train on rank 0 while the other ranks evaluate
  wandb=false        send the metrics to Weights & Biases
  init=RUN           start from the elites of another run
  config=FILE        take settings from a YAML file, such as a run's cfg.yaml
  Dotted keys set a part's fields: emitter.env_batch_size=200 task.episode_len=100

example:
  mpirun -n 8 python -m refqd_mpi task=ant_uni emitter=PGA-ME generations=100

exit status: 0 finished, 2 input refused, 75 stopped early and resumable, 1 failed"""


def help_text(catalog: Catalog) -> str:
    """Return the usage, with the commands and the catalog's choices for each part."""
    choices = (
        textwrap.fill(
            ", ".join(catalog.choices(group)),
            _WIDTH,
            initial_indent=f"{group}s:".ljust(12),
            subsequent_indent=" " * 12,
            break_on_hyphens=False,
        )
        for group in ("task", "emitter", "network", "framework")
    )
    return _TEXT.format(
        commands="\n".join(f"  {name:13}{command.summary}" for name, command in COMMANDS.items()),
        choices="\n".join(choices),
    )


def command_help(name: str) -> str:
    """Return one command's usage, with each of its own settings and that one's default."""
    command = COMMANDS[name]
    launcher = "[mpirun -n RANKS] " * command.on_all_ranks
    paragraphs = [f"usage: {launcher}python -m refqd_mpi {name} {command.usage}", command.summary]
    if command.settings:
        fields = pkgutil.resolve_name(f"refqd_mpi.{command.settings}").model_fields
        entries = (_entry(key, field) for key, field in fields.items())
        paragraphs.append("\n".join(["settings, with their defaults:", *entries]))
    more = f"{command.more} See docs/{command.page}.md.".strip()
    return "\n\n".join([*paragraphs, textwrap.fill(more, _WIDTH)])


def _entry(key: str, field: Any) -> str:
    default = json.dumps(field.default, separators=(",", ":")).strip('"').removesuffix(".0")
    choices = ", ".join(dict.fromkeys(_choices(field.annotation)))
    meaning = (field.description or "").replace("`", "") + f" One of {choices}." * bool(choices)
    return textwrap.fill(
        meaning,
        _WIDTH,
        initial_indent=f"  {key}={default}  ".ljust(_INDENT),
        subsequent_indent=" " * _INDENT,
        break_on_hyphens=False,
    )


def _choices(annotation: Any) -> Iterator[str]:
    """Yield the words that a type admits, if it lists them."""
    for argument in typing.get_args(annotation):
        yield from [argument] if typing.get_origin(annotation) is Literal else _choices(argument)
