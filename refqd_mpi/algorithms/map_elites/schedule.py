"""RefQD's calendar and budget: loops, periods, and what each generation is charged."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """Converts between generations and RefQD's loops, periods, evaluations and steps."""

    batch_size: int
    """Evaluations charged for each generation."""
    loop_length: int
    """Generations per loop."""
    loops_per_period: int
    refresh_cost: int
    """Evaluations charged for the refresh that ends a period, with empty cells counted too."""
    episode_len: int
    first_cost: int = 0
    """Evaluations charged for generation 0, which is free unless it is another run's elites."""

    @property
    def period(self) -> int:
        """Generations from one refresh and measurement to the next."""
        return self.loop_length * self.loops_per_period

    def counts(self, generation: int) -> dict[str, int]:
        """Return the budget spent. A short episode costs a whole one."""
        n_evals = generation * self.batch_size + generation // self.period * self.refresh_cost
        n_evals += self.first_cost
        return {
            "n_loops": -(-generation // self.loop_length),
            "n_iters": generation,
            "n_evals": n_evals,
            "n_steps": n_evals * self.episode_len,
        }

    def generations_for(self, total_steps: int) -> int:
        """Return the generations of the fewest whole periods that spend the budget."""
        first, after_a_period = (self.counts(n)["n_steps"] for n in (0, self.period))
        return -(-max(total_steps - first, 0) // (after_a_period - first)) * self.period
