"""What a checkpoint of a well-filled run costs, beside the default interval between two."""

import tempfile

from benchmarks.jobs import run_job

FILLED, EXTRA = 42, 6


def main() -> None:
    for emitter in ("ME", "Ref-PGA-ME"):
        with tempfile.TemporaryDirectory() as folder:
            # The half cheetah never falls, so it fills the buffer and the archive fastest.
            words = ["task=halfcheetah_uni", f"emitter={emitter}"]
            run_job(2, *words, f"generations={FILLED}", folder=folder)
            plain = run_job(2, *words, f"generations={FILLED + EXTRA}", folder=folder)
            often = [f"generations={FILLED + 2 * EXTRA}", "checkpoint_generations=1"]
            saving = run_job(2, *words, *often, folder=folder)
        total = [float(row["total_time"]) for row in saving.rows]
        work = (total[FILLED + EXTRA] - total[FILLED], total[-1] - total[FILLED + EXTRA])
        save = ((saving.seconds - work[1]) - (plain.seconds - work[0])) / (EXTRA - 1)
        interval = min(300, 1000 * (total[FILLED] - total[2]) / (FILLED - 2))
        print(
            f"{emitter}: {save:.2f} s a save, at most every {interval:.0f} s: {save / interval:.2%}"
        )


if __name__ == "__main__":
    main()
