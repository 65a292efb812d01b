"""`python -m refqd_mpi`."""

import sys

from refqd_mpi.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
