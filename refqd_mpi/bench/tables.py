"""`bench`'s findings as text."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from refqd_mpi.analysis.tables import Cell, Table
from refqd_mpi.bench.cost_model import NETWORK
from refqd_mpi.bench.results import (
    PHYSICS,
    Generation,
    MujocoRate,
    Point,
    Prediction,
    Results,
    RolloutRate,
    Scaling,
)
from refqd_mpi.common.memory import format_bytes
from refqd_mpi.common.text import plural, printable


def text_of(results: Results, part: str) -> str:
    """Return the tables of one part: `rollouts`, `generations` or `scaling`."""
    if part == "rollouts":
        physics = [rate for rate in results.mujoco if rate.policy == PHYSICS]
        whole = [rate for rate in results.mujoco if rate.policy != PHYSICS]
        texts = [_rollouts(results.rollouts), _physics(physics), _mujoco_rollouts(whole)]
        return "\n".join(filter(None, texts))
    if part == "generations":
        return _generations(results.generations) if results.generations else ""
    return "\n".join(_measured(scaling) + _predicted(scaling) for scaling in results.scaling)


def _rounded(value: float) -> float:
    """Round to three figures, which is more than a timing has."""
    return float(f"{value:.3g}")


def _means(ratios: dict[str, list[float]]) -> Iterator[str]:
    for name, values in ratios.items():
        if len(values) > 1:
            mean = statistics.geometric_mean(values)
            yield f"geometric mean of {len(values)} ratios, {printable(name)}: {mean:.3g}\n"


def _rollouts(rates: Sequence[RolloutRate]) -> str:
    if not rates:
        return ""
    peers = {(rate.task, rate.policy): rate for rate in rates if rate.is_peer}
    rows: list[list[Cell]] = []
    ratios = defaultdict[str, list[float]](list)
    for rate in rates:
        ratio = None
        if (peer := peers.get((rate.task, rate.policy))) and not rate.is_peer:
            ratio = rate.steps_per_second / peer.steps_per_second
            ratios[f"{rate.contender}, {rate.policy}"].append(ratio)
        figures = (rate.batch, _rounded(rate.steps_per_second), ratio and _rounded(ratio))
        rows.append(
            [rate.task, rate.policy, rate.contender, *figures, round(rate.compile_seconds, 1)]
        )
    titles = ("task", "policy", "engine", "batch", "steps/s", "times the peer", "compile s")
    heading = "Rollouts on one thread or GPU, with every step simulated\n"
    own = dict.fromkeys(printable(rate.task) for rate in rates if rate.live_steps)
    notes = (
        f"{task} takes no step after an episode's end, so only live steps count.\n" for task in own
    )
    return "".join([heading, Table(titles, rows).text(), *notes, *_means(ratios)])


def _beside(
    rate: MujocoRate, peer: str, rates: Sequence[MujocoRate], ratios: dict[str, list[float]]
) -> float | None:
    """Return an engine's ratio to a peer's fastest form, and add it to the `ratios`."""
    theirs = [x.steps_per_second for x in rates if x.task == rate.task and peer in x.contender]
    if rate.is_peer or not theirs:
        return None
    ratio = rate.steps_per_second / max(theirs)
    ratios.setdefault(f"{rate.contender} to {peer}", []).append(ratio)
    return _rounded(ratio)


def _difference(rate: MujocoRate) -> str | None:
    return None if rate.step_difference is None else f"{rate.step_difference:.1e}"


def _physics(rates: Sequence[MujocoRate]) -> str:
    if not rates:
        return ""
    ratios: dict[str, list[float]] = {}
    rows: list[list[Cell]] = [
        [
            rate.task,
            rate.contender,
            rate.live_steps,
            _rounded(rate.steps_per_second * rate.frame_skip),
            _beside(rate, "mujoco.rollout", rates, ratios),
            _difference(rate),
        ]
        for rate in rates
    ]
    titles = ("task", "engine", "steps", "substeps/s", "times the peer", "step difference")
    heading = "MuJoCo's physics alone on one thread, from the same states with the same controls\n"
    note = "The kernel also computes the observation, the reward and the descriptor.\n"
    return "".join([heading, Table(titles, rows).text(), note, *_means(ratios)])


def _mujoco_rollouts(rates: Sequence[MujocoRate]) -> str:
    if not rates:
        return ""
    ratios: dict[str, list[float]] = {}
    rows: list[list[Cell]] = [
        [
            rate.task,
            rate.contender,
            rate.batch,
            rate.live_steps,
            _rounded(rate.steps_per_second),
            *(_beside(rate, peer, rates, ratios) for peer in ("Gymnasium", "MJX")),
            _difference(rate),
            round(rate.compile_seconds, 1),
        ]
        for rate in rates
    ]
    titles = ["task", "engine", "batch", "steps", "steps/s", "times Gymnasium", "times best MJX"]
    titles += ["step difference", "compile s"]
    heading = (
        f"Live steps on MuJoCo's physics on one thread or GPU, with {rates[0].policy} policies\n"
    )
    note = "Only what the disk cache lacked was compiled.\n"
    return "".join([heading, Table(titles, rows).text(), note, *_means(ratios)])


def _generations(generations: Sequence[Generation]) -> str:
    times: list[list[Cell]] = []
    traffic: list[list[Cell]] = []
    ratios = defaultdict[str, list[float]](list)
    for timed in generations:
        seconds = map(_rounded, (timed.seconds, *timed.phases.values()))
        times.append([timed.job, timed.threads, timed.live_steps, *seconds, None, None])
        if timed.qdax_seconds:
            times[-1][-2:] = map(_rounded, (timed.qdax_seconds, timed.qdax_seconds / timed.seconds))
            ratios[timed.job.partition(" on ")[0]].append(timed.qdax_seconds / timed.seconds)
        if timed.ranks > 1:
            total, others = (
                sum(timed.bytes.values()),
                timed.bytes["context"] + timed.bytes["results"],
            )
            sizes = (*timed.bytes.values(), total, others + timed.weight_bytes)
            traffic.append([timed.job, *(format_bytes(round(size)) for size in sizes)])
    first = generations[0]
    titles = ("job", "threads", "live steps", "in all", *first.phases, "QDax", "ratio")
    parts = [
        f"Seconds a generation on {plural(first.ranks, 'rank')}\n",
        Table(titles, times).text(),
    ]
    if first.shares_cores:
        parts.append("The ranks outnumber a node's cores, and took turns on them.\n")
    if ratios:
        parts += ["QDax has one thread or GPU, however many the job has.\n", *_means(ratios)]
    if traffic:
        titles = ("job", *first.bytes, "in all", "in all if children went as weights")
        parts += ["\nBytes on the wire a generation\n", Table(titles, traffic).text()]
    return "".join(parts)


def _outlook(prediction: Prediction) -> list[Cell]:
    return [_rounded(prediction.seconds), prediction.bottleneck]


def _gain(point: Point, alone: Point, seconds: float | None, of_one: float | None) -> list[Cell]:
    """Return the seconds, the speed-up in children a second, and that for each rank."""
    if not (seconds and of_one):
        return [None] * 3
    gain = (point.batch / seconds) / (alone.batch / of_one)
    return [_rounded(seconds), _rounded(gain), f"{gain / point.ranks:.0%}"]


def _measured(scaling: Scaling) -> str:
    points = [*scaling.points("strong"), *scaling.points("weak")]
    alone, rows = points[0], list[list[Cell]]()
    for point in points:
        clock = _gain(point, alone, point.seconds, alone.seconds)
        if point.shares_cores:
            clock[1:] = "shared cores", None
        path = _gain(point, alone, point.critical_path, alone.critical_path)
        rows.append([point.series, point.ranks, point.batch, *clock, *path])
    titles = ["series", "ranks", "batch", "clock s", "speed-up", "efficiency"]
    titles += ["critical path s", "speed-up", "efficiency"] * bool(alone.critical_path)
    parts = [
        f"Measured scaling of {printable(scaling.job)}\n",
        Table(titles, [row[: len(titles)] for row in rows]).text(),
    ]
    if any(point.shares_cores for point in points):
        parts.append("Where ranks outnumber a node's cores, the clock says nothing of scaling.\n")
    if alone.critical_path:
        rows = [
            [p.series, p.ranks, p.batch, *map(_rounded, p.critical_phases.values())] for p in points
        ]
        parts += [
            "\nThe critical path is CPU time along the slowest ranks, not time on a clock. It "
            "leaves out\nwaits, the wire and contention for memory. Its seconds by phase:\n",
            Table((*titles[:3], *alone.critical_phases), rows).text(),
            _against_the_clock(scaling.points("strong")),
        ]
    return "".join(parts)


def _against_the_clock(points: Sequence[Point]) -> str:
    point = [point for point in points if not point.shares_cores][-1]
    if point.ranks == 1 or not point.critical_path:
        return ""
    return (
        f"Check on {point.ranks} ranks with cores of their own: the clock took "
        f"{point.seconds / point.critical_path:.2f} times the critical path\n"
    )


def _predicted(scaling: Scaling) -> str:
    if not scaling.predicted:
        return ""
    alone = scaling.points("strong")[0]
    predicted: list[list[Cell]] = [
        [strong.ranks, *_outlook(strong), weak.batch, *_outlook(weak)]
        for strong, weak in zip(
            scaling.predictions("strong"), scaling.predictions("weak"), strict=True
        )
    ]
    (held_out,), (expected,) = scaling.points("held out"), scaling.predictions("held out")
    predicted_seconds, measured, measure = expected.seconds, held_out.seconds, "measured"
    if held_out.shares_cores and held_out.critical_path:
        predicted_seconds -= expected.parts[NETWORK]
        measured, measure = held_out.critical_path, "critical path"
    titles = ("ranks", f"s, batch {alone.batch}", "bottleneck", "growing batch", "s", "bottleneck")
    return "".join(
        [
            f"\nCheck of the model on a run that it was not fitted to, of {held_out.batch:,} "
            f"children on {plural(held_out.ranks, 'rank')}: predicted {predicted_seconds:.3g} s, "
            f"{measure} {measured:.3g} s ({predicted_seconds / measured - 1:+.0%})\n",
            "\nPredicted, not measured: seconds a generation",
            "\n"
            if scaling.model["wire"]
            else ", without the network, which takes 2 cores to time\n",
            Table(titles, predicted).text(),
        ]
    )
