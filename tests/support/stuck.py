"""An emitter that stays for hours in one call, in which Python runs no handler of a signal."""

import hashlib
from pathlib import Path

from refqd_mpi import Emitter


def mutate(parents, rng):
    Path("stuck").touch()
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1, 4096)


emitter = Emitter(mutate=mutate)
