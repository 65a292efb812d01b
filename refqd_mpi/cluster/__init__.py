"""The ranks and their machines. Only this package imports mpi4py."""
