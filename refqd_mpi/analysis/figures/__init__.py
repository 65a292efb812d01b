"""The figures of `plot`. Each function returns one, and writes nothing."""
