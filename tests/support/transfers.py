"""Every kind of transfer in many small pieces, on 3 ranks; or with `huge`, over 2 GiB on 2."""

import sys
import zlib

import numpy as np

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
    size = 2**31 + 1000
    data = np.zeros(size, np.uint8)
    data[:: 2**20], data[-1] = 7, 9
    checksum = zlib.crc32(data)
    assert zlib.crc32(world.broadcast(data.tobytes() if world.rank == 0 else b"")) == checksum
    gathered = world.gather_uneven(data[: size * world.rank])
    assert [zlib.crc32(part) for part in gathered] == ([0, checksum] if world.rank == 0 else [])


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
