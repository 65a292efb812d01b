"""Compares the methods of MAP-Elites at equal CPU time."""
