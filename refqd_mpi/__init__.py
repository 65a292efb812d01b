"""A distributed population evaluator for quality-diversity research, on JAX and MPI.

What is public, and stays working, is the command line with its settings and the files of
a run folder. The modules of this package are internal and may change in any release.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
