"""`typ=time`: RefQD's figure for the seconds that a loop takes."""

import csv

import numpy as np

_SMOOTHING = 0.3


def loop_time_line(metrics: str) -> str:
    """Return the line of tm.csv, given the text of metrics.csv for two periods.

    After each loop the time is the mean of the last period's loops. These are smoothed by a
    moving average that is corrected for its start at zero.
    """
    ends = list({row["n_loops"]: row for row in csv.DictReader(metrics.splitlines())}.values())
    seconds = np.diff([float(row["total_time"]) for row in ends])
    period = len(seconds) // 2
    means = [seconds[:end][-period:].mean() for end in range(1, len(seconds) + 1)]
    smoothed = np.average(means[::-1], weights=_SMOOTHING ** np.arange(len(means)))
    return f"{ends[-1]['n_loops']},{ends[-1]['n_evals']},{smoothed:.6g}\n"
