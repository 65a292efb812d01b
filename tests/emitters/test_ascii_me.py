"""`emitter=ASCII-ME`: its advantages, what it keeps and sends, and whole runs."""

import numpy as np
import pytest

from refqd_mpi.algorithms.map_elites.algorithm import MapElites
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.randomness import Streams
from refqd_mpi.emitters.ascii_me import AsciiEmitter, AsciiSettings, Summary
from refqd_mpi.evaluator.recipes import OperatorTable
from refqd_mpi.learners.imitation import Imitation, Target
from refqd_mpi.policies.control import MLPSettings
from refqd_mpi.rollout.transitions import transition_dtype
from refqd_mpi.tasks.base import TaskSpec
from tests.support.emitters import archive_of, evaluations_of, feedback_on
from tests.support.jobs import (
    arrays,
    assert_same_run,
    column,
    configure,
    newest_checkpoint,
    small,
)

pytestmark = pytest.mark.usefixtures("one_core")

SPEC = TaskSpec((3,), 2, (0, 0), (1, 1), 0.0, episode_len=40)
POLICY = MLPSettings(name="", mlp_hidden_layer_sizes=(8, 8)).policy((3,), 2)
SETTINGS = AsciiSettings(name="ASCII-ME", env_batch_size=24)
STREAMS = Streams(0, 1)


def episode_of(observations, rewards, actions=0):
    rows = np.zeros(len(rewards), transition_dtype(SPEC))
    rows["observation"], rows["reward"], rows["action"] = observations, rewards, actions
    return rows


def random_episodes(*lengths):
    rng = np.random.default_rng(lengths)
    return [
        episode_of(rng.normal(size=(n, 3)), rng.normal(size=n), rng.uniform(-1, 1, (n, 2)))
        for n in lengths
    ]


def plain_advantages(parent, target):
    def to_go(episode, step):
        return sum(0.99**i * float(reward) for i, reward in enumerate(episode["reward"][step:]))

    def cosine(step):
        if step >= len(parent):
            return 0
        one, other = parent["observation"][step], target["observation"][step]
        return one @ other / np.linalg.norm(one) / np.linalg.norm(other)

    steps = range(len(target))
    return np.array([max(0.25, cosine(t)) * (to_go(target, t) - to_go(parent, t)) for t in steps])


def told(emitter, state, episodes, slots, in_use):
    """Return the state after children with these slots, and the archive that has those in use."""
    archive = archive_of(np.arange(2.0 * len(in_use)).reshape(-1, 2), in_use)
    feedback = feedback_on(evaluations_of(np.zeros((len(slots), 2)), episodes), archive)
    feedback = feedback._replace(entries=feedback.entries._replace(slots=np.array(slots)))
    return emitter.tell(state, feedback, STREAMS)[0], archive


def children_of(emitter, batch, store):
    table = OperatorTable(emitter.operators)
    recipes = table.recipes(batch.groups, np.zeros((emitter.n_children, 2), np.uint32))
    return table.build(recipes, store, batch.context)


@pytest.mark.parametrize(
    ("seen", "advantage"),
    [((-2, 0, 0), 2), ((0, 0, 0), 2), ((5, 0, 0), 8), ((3, 4, 0), 4.8), ((3e30, 4e30, 0), 4.8)],
)
def test_a_gain_of_8_counts_by_how_alike_the_observations_are(seen, advantage):
    parent, target = (Summary.of(episode_of(*x), 0.99) for x in (([(1, 0, 0)], [1]), ([seen], [9])))
    assert target.advantages_over(parent, 0.25) == pytest.approx([advantage])


def test_each_child_learns_from_one_parent_and_one_target_which_is_sent_once():
    emitter, rng = AsciiEmitter(SETTINGS, SPEC, POLICY), np.random.default_rng(0)
    store = np.stack([POLICY.head.init(rng) for _ in range(8)])
    elites, latest = random_episodes(17, 33), random_episodes(40, 0, 1, 16)
    state, _ = told(emitter, emitter.init(store[0], STREAMS), elites, [5, 2], [2, 5])
    state, archive = told(emitter, state, latest, [0, 1, 3, 4], [2, 5])
    batch = emitter.ask(state, archive, STREAMS)
    assert len(batch.context["observations"]) == len(batch.context["actions"]) == 40 + 1 + 16

    parents, targets = batch.groups[0].parents[:, 0], []
    for slot, length in zip(parents, batch.context["spans"][:, 2], strict=True):
        (rows,) = (episode for episode in latest if len(episode) == length)
        gains = plain_advantages(elites[[5, 2].index(slot)], rows)
        targets.append(Target(rows["observation"], rows["action"], gains))
    assert set(parents) == {2, 5}
    gains = np.concatenate([target.advantages for target in targets])
    np.testing.assert_allclose(batch.context["advantages"], gains, atol=1e-5)
    wanted = Imitation(SETTINGS, POLICY.head, 40).children(store[parents], targets)
    np.testing.assert_allclose(children_of(emitter, batch, store), wanted, atol=1e-5)


def test_a_parents_own_episode_gives_the_parent_back():
    emitter, parent = AsciiEmitter(SETTINGS, SPEC, POLICY), POLICY.head.init(STREAMS.generator(""))
    state, archive = told(emitter, emitter.init(parent, STREAMS), random_episodes(35), [0], [0])
    assert (
        children_of(emitter, emitter.ask(state, archive, STREAMS), parent[None]) == parent
    ).all()


def test_generations_in_which_all_fail_leave_a_state_that_can_be_saved_and_asked():
    emitter, failed = AsciiEmitter(SETTINGS, SPEC, POLICY), random_episodes(0, 0)
    state, _ = told(emitter, emitter.init(None, STREAMS), failed, [0, 1], [])
    state = emitter.restore(emitter.save(state))
    state, _ = told(emitter, state, random_episodes(3, 5), [0, 1], [1])
    state, archive = told(emitter, state, failed, [0, 2], [1])
    saved = emitter.save(state)
    assert saved["kept/slots"].tolist() == [1] and saved["buffer/lengths"].tolist() == [3, 5]
    asked = [emitter.ask(x, archive, STREAMS).context for x in (state, emitter.restore(saved))]
    np.testing.assert_equal(*asked)


@pytest.mark.parametrize(
    "words",
    [
        "emitter.repertoire_kwargs.depth=2 emitter.refresh_depth=1",
        "emitter.samples=2 task.random_starts=true",
    ],
)
def test_each_slot_in_use_has_an_episode_of_its_own_genotype(train, tmp_path, monkeypatch, words):
    """Episodes fail, slots are reused, and entries are played again."""
    played, tell, step, checked = {}, AsciiEmitter.tell, MapElites.step, []

    def telling(emitter, state, feedback, streams):
        children = feedback.fetch(np.arange(len(feedback.seeds)))
        for child, rows in zip(children, feedback.evaluations.transitions, strict=True):
            played.setdefault(child.tobytes(), []).append(Summary.of(rows, 0.99).returns.tolist())
        return tell(emitter, state, feedback, streams)

    def stepping(algorithm, evaluator, state, number):
        state, row = step(algorithm, evaluator, state, number)
        kept = state.emitter[0].kept
        assert sorted(kept) == sorted(state.archive.slots)
        for slot, summary in kept.items():
            assert summary.returns.tolist() in played[evaluator.genotypes[slot].tobytes()]
        checked.append(len(kept))
        return state, row

    monkeypatch.setattr(AsciiEmitter, "tell", telling)
    monkeypatch.setattr(MapElites, "step", stepping)
    words = [*words.split(), "task.poison=reward", "task.poisoned_above=0.6", "generations=7"]
    assert train(*small("ASCII-ME"), *words, f"out={tmp_path}") == 0
    assert len(checked) == 8 and min(checked) > 3 and column(tmp_path, "nonfinite").any()


def test_its_children_alone_improve_the_archive_and_overlap_changes_nothing(
    train, catalog, tmp_path
):
    words = [*small("ASCII-ME"), "emitter.proportion_mutation_ga=0", "generations=6"]
    for overlap in ("false", "true"):
        assert train(*words, f"overlap={overlap}", f"out={tmp_path / overlap}") == 0
    assert_same_run(tmp_path / "false", tmp_path / "true")
    best = column(tmp_path / "true", "max_fitness")
    assert best[-1] > best[0]

    _, algorithm = configure(catalog, *words, "overlap=true")
    assert algorithm.learns == "never"  # Or rank 0 would be spared for a learner.
    saved = arrays(newest_checkpoint(tmp_path / "true"))
    size = sum(x.nbytes for name, x in saved.items() if name.startswith("state/ascii/"))
    assert 0 < size < sum(need.size for need in algorithm.memory_needs() if "episodes" in need.what)


def test_the_memory_of_the_elites_episodes_is_declared(catalog):
    words = ("task=walker2d_uni", "emitter=ASCII-ME", "task.episode_len=1000")
    few, many = (configure(catalog, *words, f"framework.n_centroids={n}")[1] for n in (10, 1010))
    sizes = [{need.what: need.size for need in x.memory_needs()} for x in (few, many)]
    episodes = 1000 * 1000 * 4 * (few.workload.task.spec.observation_size + 1)
    assert sizes[1]["the elites' episodes"] - sizes[0]["the elites' episodes"] == 2 * episodes


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("task=sphere", "continuous actions, and task=sphere is a function"),
        ("task=toy-v5", "continuous actions, and task=toy-v5 has discrete actions"),
        ("task=toy emitter.proportion_mutation_ga=1", "must be below 1"),
    ],
)
def test_what_it_cannot_take_is_refused(catalog, words, message):
    with pytest.raises(Refusal, match=message):
        configure(catalog, "emitter=ASCII-ME", *words.split())
