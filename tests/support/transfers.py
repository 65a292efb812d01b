"""Every kind of transfer in many small pieces, on 3 ranks; or with `huge`, over 2 GiB on 2."""

import sys

import numpy as np
from xxhash import xxh3_64_digest

from refqd_mpi.cluster import group
from refqd_mpi.cluster.world import World


def payload(rank):
    return np.arange([700, 0, 1301][rank], dtype=np.float32) + rank


def check(world):
    rank, text = world.rank, bytes(range(256)) * 9
    assert world.broadcast(text if rank == 0 else b"") == text
    assert world.broadcast() == b""
    gathered = world.gather_uneven(payload(rank))
    np.testing.assert_equal(gathered, [payload(r) for r in range(3)] if rank == 0 else [])
    assert world.all_gather_json({"é": rank}) == [{"é": r} for r in range(3)]
    previous = (rank - 1) % 3
    received = np.zeros_like(payload(previous))
    world.exchange([((rank + 1) % 3, payload(rank))], [(previous, received)])
    np.testing.assert_array_equal(received, payload(previous))

    shared = group.SharedArray(world.node, (3, 2))
    shared.array[rank] = rank
    shared.synchronise()
    assert shared.array.tolist() == [[0, 0], [1, 1], [2, 2]]
    shared.free()


def check_huge(world):
    """There and back again. Most of the time goes into clearing memory, so it makes few copies."""
    sent = bytes(range(251)) * (2**31 // 251 + 4) if world.rank == 0 else b""
    received = np.frombuffer(world.broadcast(sent), np.uint8)
    assert len(received) > 2**31
    gathered = world.gather_uneven(received[: len(received) * world.rank])
    expected = [b"", sent] if world.rank == 0 else []
    assert list(map(xxh3_64_digest, gathered)) == list(map(xxh3_64_digest, expected))


if __name__ == "__main__":
    world = World()
    try:
        if "huge" in sys.argv:
            check_huge(world)
        else:
            group.PIECE_BYTES = 1000
            check(world)
        world.leave()
    except Exception as error:
        world.watch.fail(error)
