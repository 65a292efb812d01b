"""Progress for a person: a bar on a terminal, and plain lines in a log file."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from refqd_mpi.algorithms.base import Row
from refqd_mpi.common.timing import format_duration

SECONDS_BETWEEN_LINES = 10.0
_BAR = "{n_fmt}/{total_fmt} |{bar}| {desc}"


def headline_number(value: Any) -> str:
    """Return a metric with commas between thousands, and few decimals."""
    return f"{value:,}" if isinstance(value, int) else f"{value:,.{1 if abs(value) >= 10 else 3}f}"


class Progress:
    """Shows the latest `headline` metrics, and the time left until `target`."""

    def __init__(
        self,
        done: int,
        target: int,
        headline: Sequence[str],
        width: int | None,
        unit: str = "generation",
    ) -> None:
        """`width` is the terminal's, or None if output goes elsewhere."""
        self._target, self._headline, self._unit = target, headline, unit
        self._printed_at = -SECONDS_BETWEEN_LINES
        self._first: tuple[int, float] | None = None
        self._latest: Row = {}
        self._bar = None
        if width is not None:
            self._bar = tqdm(
                total=target,
                initial=done,
                ncols=width,
                file=sys.stdout,
                bar_format=_BAR,
                miniters=0,
            )

    def update(self, generation: int, row: Row) -> None:
        """Take in a generation's metrics. Without a terminal, print at most every few seconds."""
        now = time.monotonic()
        self._latest |= {name: row[name] for name in self._headline if row[name] is not None}
        if self._bar is not None:
            self._bar.set_description_str(self._description(generation, now), refresh=False)
            self._bar.update(generation - self._bar.n)
        elif generation == self._target or now - self._printed_at >= SECONDS_BETWEEN_LINES:
            self._printed_at = now
            line = f"{self._unit} {generation}/{self._target}: {self._description(generation, now)}"
            print(line.removesuffix(": "), flush=True)
        if self._first is None and generation > 0:  # The rate leaves out generations that compile.
            self._first = (generation, now)

    def close(self) -> None:
        """End the bar's line, if there is a bar."""
        if self._bar is not None:
            self._bar.close()

    def _description(self, generation: int, now: float) -> str:
        parts = [f"{name} {headline_number(value)}" for name, value in self._latest.items()]
        if self._first is not None and generation < self._target:
            each = (now - self._first[1]) / (generation - self._first[0])
            parts.insert(0, f"{format_duration(each * (self._target - generation))} left")
        return ", ".join(parts)
