"""Trains each kind of learner in teams of several sizes, and prints a digest of each result."""

import hashlib
import json
import sys

from refqd_mpi.cluster.environment import prepare_environment

prepare_environment()

import jax  # noqa: E402
import numpy as np  # noqa: E402

from refqd_mpi.cluster.devices import start_jax  # noqa: E402
from refqd_mpi.cluster.placement import Placement  # noqa: E402
from refqd_mpi.cluster.rank_team import RankTeam  # noqa: E402
from refqd_mpi.cluster.world import World  # noqa: E402
from refqd_mpi.learners.dqn import DoubleDQN, DoubleDQNSettings  # noqa: E402
from refqd_mpi.learners.replay import ReplayBuffer  # noqa: E402
from refqd_mpi.learners.td3 import TD3  # noqa: E402
from refqd_mpi.learners.td3_losses import CriticSettings, TD3Losses, TD3Settings  # noqa: E402
from refqd_mpi.learners.trunk import Elites, TrunkSettings  # noqa: E402
from refqd_mpi.policies.control import MLPSettings, SharedMLPSettings  # noqa: E402
from refqd_mpi.rollout.transitions import transition_dtype  # noqa: E402
from refqd_mpi.tasks.base import TaskSpec  # noqa: E402

KINDS = ("PGA", "Ref-PGA", "DQN", "Ref-DQN")
# The trunk trains in the first two phases, and rests in the third.
TRUNK = TrunkSettings(
    num_decision_updating_representation=11,
    representation_lr_decay_rate=0.1,
    representation_lr_floor=1e-5,
)


def learner_of(kind):
    """Return a learner, and a store of heads for it."""
    trunk, network = None, MLPSettings(name="", mlp_hidden_layer_sizes=(8,))
    if "Ref" in kind:
        trunk, network = (
            TRUNK,
            SharedMLPSettings(name="", representation_mlp_hidden_layer_sizes=(8,)),
        )
    policy = network.policy((5,), 2)
    heads = np.stack([policy.head.init(np.random.default_rng(seed)) for seed in range(9)])
    if "DQN" in kind:
        settings = DoubleDQNSettings(num_dqn_training_steps=25, target_policy_update_interval=4)
        return DoubleDQN(policy, settings, trunk), heads
    critic = CriticSettings(mlp_hidden_layer_sizes=(16,))
    return TD3(
        TD3Losses(policy, TD3Settings(critic_net=critic, num_critic_training_steps=25)), trunk
    ), heads


def digest_of_training(learner, heads, team):
    is_discrete, rng = isinstance(learner, DoubleDQN), np.random.default_rng(0)
    rows = np.zeros(200, transition_dtype(TaskSpec((5,), 2, (), (), 0, is_discrete)))
    for name in ("observation", "action", "reward", "done"):
        rows[name] = rng.integers(2, size=rows[name].shape)
    rows["done"][-1] = True
    buffer, state = ReplayBuffer(200, rows.dtype), learner.init(heads[0], rng)
    buffer.append([rows])
    for _ in range(3):
        state = learner.train(state, buffer, Elites(heads, np.arange(9)), rng, team)
        team.dismiss()
    assert state.greedy.adam.count >= 3 * 12
    return hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(state))).hexdigest()


def main():
    world, digests = World(timeout=120), {}
    start_jax(Placement(threads=1, gpus=[], evaluates_on_gpu=False))
    for kind in KINDS:
        learner, heads = learner_of(kind)
        for ranks in json.loads(sys.argv[1]):
            team = RankTeam(world, ranks, learner.training, heads, is_fixed=True)
            if world.rank == 0:
                digests.setdefault(kind, []).append(digest_of_training(learner, heads, team))
            for _ in range(3 * (world.rank != 0)):
                team.serve()
            team.close()
    if world.rank == 0:
        print(json.dumps(digests))
    world.leave()


if __name__ == "__main__":
    main()
