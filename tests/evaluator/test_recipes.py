import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refqd_mpi.common import randomness
from refqd_mpi.common.randomness import Streams
from refqd_mpi.emitters.operators import iso_line
from refqd_mpi.evaluator.messages import Message
from refqd_mpi.rollout.transitions import transition_dtype
from tests.support.emitters import archive_of, evaluations_of, feedback_on
from tests.support.jobs import configure


def test_a_message_survives_its_bytes():
    arrays = {"odd": np.uint8([1, 10, 3]), "none": np.zeros((0, 2)), "turned": np.eye(2, 3).T}
    message = Message.from_bytes(Message("play", {"keeps": True}, arrays).to_bytes())
    assert message[:2] == ("play", {"keeps": True})
    np.testing.assert_equal(message.arrays, arrays)


def test_keys_differ_by_seed_purpose_generation_and_index_but_not_by_count():
    draws = [(s, p, g) for s in (0, 1, 2**32) for p in ("a", "b") for g in (0, 1)]
    keys = np.concatenate([randomness.keys(*draw, 5) for draw in draws])
    assert len(np.unique(keys, axis=0)) == len(keys)
    np.testing.assert_array_equal(randomness.keys(0, "a", 0, 2), keys[:2])


@given(st.integers(0, 2**70), st.integers(0, 10**6), st.integers(0, 300))
def test_keys_are_the_words_of_numpys_seed_sequence(seed, generation, count):
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(b"a"), generation))
    wanted = sequence.generate_state(2 * count).reshape(count, 2)
    np.testing.assert_array_equal(
        randomness.keys(seed, "a", generation, count), wanted, strict=True
    )


def iso_line_children(iso_sigma, line_sigma):
    parents = np.random.default_rng(0).standard_normal((2, 500), np.float32)
    recipes = {"seed": randomness.keys(0, "test", 0, 400)}
    children = iso_line(iso_sigma, line_sigma).build(np.stack([parents] * 400), recipes, {})
    return np.array(children) - parents[0], parents[1] - parents[0]


def test_without_isotropic_noise_a_child_lies_on_its_parents_line():
    moves, line = iso_line_children(0.0, 0.05)
    along = moves @ line / (line @ line)
    np.testing.assert_allclose(moves, along[:, None] * line, atol=1e-6)
    assert along.std() == pytest.approx(0.05, rel=0.1)


def test_isotropic_noise_is_drawn_for_each_weight_of_each_child():
    moves, _ = iso_line_children(0.005, 0.0)
    for axis in (0, 1):
        assert moves.std(axis).mean() == pytest.approx(0.005, rel=0.02)


@pytest.mark.parametrize(
    ("words", "sizes"),
    [
        ([], [49, 1, 50]),
        (["emitter=PGA-ME", "emitter.env_batch_size=8"], [3, 1, 4]),
        (["emitter.env_batch_size=1"], [0, 1, 0]),
        (["emitter.proportion_mutation_ga=0.29"], [70, 1, 29]),
    ],
)
def test_the_order_and_numbers_of_children(catalog, words, sizes):
    config, algorithm = configure(catalog, "task=toy", *words)
    policy = algorithm.workload.policy
    emitter = config.emitter.build(config.task.spec, policy)
    first = policy.head.init(np.random.default_rng(0))
    step = np.ones(1, transition_dtype(config.task.spec))
    archive = archive_of(np.zeros((1, 2)), [7])
    feedback = feedback_on(evaluations_of(np.zeros((1, 2)), [step]), archive)
    state, _ = emitter.tell(emitter.init(first, Streams(1)), feedback, Streams(1))
    groups, context = emitter.ask(state, archive, Streams(1, 1))
    assert [offspring.operator for offspring in groups] == ["gradient", "greedy", "iso_line"]
    assert [len(offspring.parents) for offspring in groups] == sizes
    assert all((offspring.parents == 7).all() for offspring in groups)
    np.testing.assert_array_equal(context["greedy"], first)
