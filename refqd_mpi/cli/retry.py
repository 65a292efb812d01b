"""`retry [restarts=N] -- COMMAND`: start a job again when it loses a rank or a node."""

from collections.abc import Sequence

from refqd_mpi.cluster.launcher import launched_size
from refqd_mpi.cluster.signals import StopSignals
from refqd_mpi.common.errors import Exit, Refusal, nearest
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.words import command_settings, split_words
from refqd_mpi.run.retry import Retry, RetrySettings

_EXAMPLE = "retry restarts=3 -- mpirun -n 8 python -m refqd_mpi task=ant_uni"


def run(words: Sequence[str], catalog: Catalog) -> Exit:
    """Run the launch command that follows `--`, with the settings that come before it."""
    if launched_size() > 1:
        raise Refusal(f"retry goes before the launcher, as in: {_EXAMPLE}")
    if "--" not in words[:-1]:
        raise Refusal(f"retry needs -- and then the whole command, as in: {_EXAMPLE}")
    end = words.index("--")
    texts = split_words(words[:end], catalog)
    for key in texts:
        if key not in RetrySettings.model_fields:
            guess = nearest(key, RetrySettings.model_fields)
            hint = f"Did you mean {guess}?" if guess else "The run's settings go at the end"
            raise Refusal(f"retry has no setting {key!r}. {hint}")
    return Retry(words[end + 1 :], command_settings(texts, RetrySettings), StopSignals()).run()
