"""Algorithms: each is `init` and `step` over explicit state, on top of the evaluator."""
