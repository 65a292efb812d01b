"""Run on 3 ranks: every kind of transfer, with pieces so small that each takes many."""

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


if __name__ == "__main__":
    group.PIECE_BYTES = 1000
    world = World()
    try:
        check(world)
        world.leave()
    except Exception as error:
        world.watch.fail(error)
