"""The ranks that share a learner's work. This is the team of one, which does it all in turn."""


class Team:
    """Runs phases of training."""

    def head_starts(self, playing_seconds: float) -> dict[int, float]:
        """Choose the ranks that will train beside an evaluation, and return each one's seconds.

        Args:
            playing_seconds: what the evaluation is expected to take one rank, or 0 if unknown.

        Returns:
            How long each of these ranks of the world is expected to train, or infinity.
        """
        return {0: float("inf")}

    def serve(self) -> None:
        """On a rank other than 0, take part in rank 0's phases until it calls `dismiss`."""

    def dismiss(self) -> None:
        """On rank 0, let the other ranks return from `serve`."""

    def close(self) -> None:
        """Release what the team holds. All ranks call this together."""
