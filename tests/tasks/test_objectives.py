"""Tasks with several objectives: users' own of all four kinds, and the robots."""

import jax
import numpy as np
import pytest

import refqd_mpi
from refqd_mpi.common.errors import Refusal
from refqd_mpi.config.composition import compose, validate
from refqd_mpi.config.edits import check_edits, user_versions
from refqd_mpi.job.trial import try_out
from refqd_mpi.policies.control import MLPSettings
from refqd_mpi.rollout.engines import SimdEngine, XlaEngine, cached_kernels
from refqd_mpi.rollout.factory import RolloutFactory
from tests.support.jobs import configure
from tests.support.manual import examples
from tests.support.toy import Toy

pytestmark = [pytest.mark.hasty, pytest.mark.usefixtures("world")]

X = np.float32([[0.125, 0.5], [0.25, 0.75], [0.375, 0], [0.75, 1], [0.5, 0.25]])
TRIPLES = np.column_stack([X[:, 0], -X[:, 1], X.sum(axis=1)])
POLICY = MLPSettings(name="", mlp_hidden_layer_sizes=(4,)).policy((3,), 2)
HEADS = np.stack([POLICY.head.init(np.random.default_rng(seed)) for seed in range(21)])
CONTEXT = {"trunk": np.zeros(0, np.float32), "start_key": np.uint32([0, 7])}
TINY = ["network.mlp_hidden_layer_sizes=[2]"]
OWN = """
import gymnasium, jax.numpy as jnp, numpy as np, refqd_mpi

THREE = dict(reference_point=(-9, -9, -9), descriptor_bounds=[(0, 9)])

def function(function, **more):
    return refqd_mpi.FunctionTask(function=function, size=2, **THREE | more)

def table(x):
    return x.__array_namespace__().stack([x[..., 0], -x[..., 1], x.sum(axis=-1)], axis=-1)

array = function(lambda x: (table(x), x[:1]))
listed = function(lambda x: ([x[0], -x[1], x.sum()], x[:1]))
batched = function(lambda x: (table(x), x[:, :1]), batched=True)
jit_array, jit_listed = (function(task.function, jit=True) for task in (array, listed))
jit_batched = function(batched.function, jit=True, batched=True)

def fails(x):
    if x[1] == 0:
        return np.nan
    return ([1, np.inf, 2], None) if x[1] == 1 else (table(x), x[:1])

failing = function(fails)
jit_failing = function(lambda x: (table(x).at[2].divide(x[1] % 1 > 0), x[:1]), jit=True)
short = function(lambda x: (x, x[:1]))
scalar = function(lambda x: (x[0], x[:1]))
jit_scalar = function(lambda x: (x[0], x[:1]), jit=True)
undeclared = function(array.function, reference_point=())
columns = function(lambda x: (table(x).T, x[:, :1]), batched=True)
jit_columns = function(columns.function, batched=True, jit=True)
column_list = function(lambda x: (list(table(x).T), x[:, :1]), batched=True)
jit_column_list = function(column_list.function, batched=True, jit=True)

# Each environment counts up to 3, where it is done. Its rewards are 1, the count and its square.
def counter(**more):
    return refqd_mpi.JaxTask(
        reset=lambda key: (0.0, jnp.zeros(1)),
        step=lambda n, action: (n + 1, action, [1, n + 1, (n + 1) ** 2], n == 2, n + 1),
        action_size=1, **THREE | more,
    )

in_jax = counter(objective_names=["steps", "count", "square"])
jax_long, jax_undeclared = counter(reference_point=(0, 0)), counter(reference_point=())
high = counter(reference_point=(0, 6, 0))

def brax_counter():
    from brax.envs.base import State

    class Counter:
        action_size = 1
        def reset(self, key):
            return State(jnp.zeros(1), jnp.zeros(1), 0.0, 0.0, {"square": 0.0})
        def step(self, state, action):
            n = state.obs[0] + 1
            return State(jnp.zeros(1), n[None], 1.0, n == 3, {"square": n**2})
    return Counter()

def brax(**more):
    return refqd_mpi.BraxTask(env=brax_counter, descriptor=lambda s: s.obs, **THREE | more)

in_brax = brax(reward=lambda state, action: [state.reward, state.obs[0], state.metrics["square"]])
brax_scalar = brax()

class Counter(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-9, 9, (1,))
    def reset(self, seed=None):
        self.n = 0
        return np.zeros(1), {}
    def step(self, action):
        self.n += 1
        return np.full(1, self.n), self.reward(), self.n == 3, False, {"square": self.n**2}
    def reward(self):
        return 1.0

class VectorCounter(Counter):
    def reward(self):
        return np.array([1, self.n, self.n**2])

def gym(env=Counter, **more):
    return refqd_mpi.GymTask(env=env, descriptor=lambda seen, _: len(seen), **THREE | more)

in_gym = gym(reward=lambda seen, action, reward, info: (reward, seen[0], info["square"]))
in_mo_gym, gym_scalar = gym(VectorCounter), gym()
gym_failing = gym(reward=lambda seen, *_: (1, np.nan if seen[0] == 2 else 1, 1))
cart = gym("CartPole-v1", reward=lambda seen, action, reward, info: (reward, action, 1 - action))
"""


@pytest.fixture
def own(write):
    write("own", OWN)


def scores(name, settings=(), genotypes=None):
    with refqd_mpi.Evaluator(name, settings=list(settings), chunk_size=4) as evaluate:
        return evaluate(evaluate.random_genotypes(5) if genotypes is None else genotypes)


def task_of(catalog, *words):
    return validate(compose(["emitter=ME", *words], catalog)).task


@pytest.mark.parametrize("prefix", ["", "jit_"])
@pytest.mark.parametrize("name", ["array", "listed", "batched"])
def test_a_function_gives_a_row_for_each_genotype(own, prefix, name):
    found = scores(f"own:{prefix}{name}", genotypes=X)
    np.testing.assert_array_equal(found.fitness, TRIPLES)
    np.testing.assert_array_equal(found.descriptors, X[:, :1])


@pytest.mark.parametrize("name", ["failing", "jit_failing"])
def test_one_objective_that_is_not_finite_fails_them_all(own, name):
    found, failed = scores(f"own:{name}", genotypes=X), X[:, 1:] % 1 == 0
    np.testing.assert_array_equal(found.fitness, np.where(failed, -np.inf, TRIPLES))
    np.testing.assert_array_equal(found.descriptors, np.where(failed, 0, X[:, :1]))


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("in_jax", "simd"),
        ("in_jax", "xla"),
        ("in_brax", "xla"),
        ("in_gym", "auto"),
        ("in_mo_gym", "auto"),
    ],
)
def test_an_environment_sums_each_objective_over_the_live_steps(own, caplog, name, engine):
    found = scores(f"own:{name}", [*TINY, f"engine={engine}"])
    assert found.fitness.tolist() == [[3, 1 + 2 + 3, 1 + 4 + 9]] * 5
    assert found.descriptors.tolist() == [[3]] * 5
    assert "engine=xla" not in caplog.text


def test_an_evaluator_scores_an_id_of_mo_gymnasium():
    found = scores("deep-sea-treasure-v0", TINY)  # Its second objective is -1 for each step.
    assert found.fitness[:, 1].tolist() == (-found.steps).tolist()


def test_a_gymnasium_id_takes_a_reward_of_the_users(own):
    (total, right, left), steps = (found := scores("own:cart", TINY)).fitness.T, found.steps
    assert total.tolist() == (right + left).tolist() == steps.tolist()
    assert right.any() and left.any()
    assert scores("own:gym_failing", TINY).fitness.tolist() == [[-np.inf] * 3] * 5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("short", "2 values as a fitness, not the 3 that reference_point declares"),
        ("scalar", "1 values as a fitness, not the 3"),
        ("jit_scalar", "1 values as a fitness, not the 3"),
        ("undeclared", "3 values as a fitness, not 1; several objectives need reference_point"),
        ("columns", r"should be \(n, 3\)"),
        ("jit_columns", r"should be \(n, 3\)"),
        ("column_list", "a list may be rows or columns"),
        ("jit_column_list", "a list may be rows or columns"),
        ("jax_long", "the reward has 3 values, not the 2 that reference_point declares"),
        ("jax_undeclared", "the reward has 3 values, not 1; several objectives need"),
        ("brax_scalar", "the reward has 1 values, not the 3"),
        ("gym_scalar", "the reward has 1 values, not the 3"),
    ],
)
def test_a_fitness_of_another_length_is_refused(own, name, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        scores(f"own:{name}")


@pytest.mark.parametrize(
    "wrong",
    [
        {"reference_point": 0},
        {"reference_point": (0,)},
        {"reference_point": (0, -np.inf)},
        {"reference_point": "ab"},
        {"objective_names": ["a", "b"]},
        {"objective_names": ["a"], "reference_point": (0, 0)},
        {"objective_names": "ab", "reference_point": np.zeros(2)},
    ],
)
def test_a_definition_checks_its_objectives(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} should"):
        refqd_mpi.FunctionTask(function=sum, size=2, descriptor_bounds=[(0, 1)], **wrong)


def test_a_spec_names_the_objectives_and_a_run_keeps_its_reference_point(own, write, catalog):
    assert task_of(catalog, "task=own:in_jax").spec.objective_names == ("steps", "count", "square")
    config = validate(compose(["task=own:array"], catalog))
    assert config.task.spec.objective_names == ("objective 1", "objective 2", "objective 3")
    recorded = user_versions(config)
    write("own", OWN.replace("(-9, -9, -9)", "(-9, -8, -9)"))
    with pytest.raises(Refusal, match=r"now has .* reference point \[-9.0, -8.0, -9.0\]"):
        check_edits(config, recorded, "run", tolerated=True)


@pytest.mark.parametrize(
    ("name", "verdict", "text"),
    [
        ("my_tasks:torn", "ok", "objective 1 and objective 2, all above"),
        ("my_tasks:thrifty", "ok", "height and minus effort, all above"),
        ("own:high", "note", "16 of 16 are not above the reference point (0, 6, 0) in objective 2"),
    ],
)
def test_doctor_compares_the_returns_with_the_reference_point(
    own, write, catalog, name, verdict, text
):
    write("my_tasks", "".join(examples("own-task")))
    words = [f"task={name}", "emitter=MOME", *TINY * (not name.endswith("torn"))]
    findings = {finding.check: finding for finding in try_out(validate(compose(words, catalog)))}
    assert "FAIL" not in [finding.verdict for finding in findings.values()]
    assert findings["objectives"].verdict == verdict and text in findings["objectives"].text


@pytest.mark.parametrize("options", [{}, {"jit": True}])
def test_an_evaluator_takes_a_plain_function_with_several_objectives(options):
    def pair(x):
        return (x[0], -x[1]), x[:1]

    with refqd_mpi.Evaluator(pair, n_objectives=2, **options) as evaluate:
        assert evaluate(X[:0]).fitness.shape == (0, 2)
        fitness, *_ = jax.jit(evaluate.scoring_function)(X, jax.random.key(0))
        np.testing.assert_array_equal(fitness, TRIPLES[:, :2])
    with (
        refqd_mpi.Evaluator(pair, n_objectives=3, **options) as evaluate,
        pytest.raises(RuntimeError, match="not the 3 that n_objectives declares"),
    ):
        evaluate(X)


@pytest.mark.parametrize("kind", ["simd", "xla"])
def test_episodes_are_the_scalar_tasks_with_one_more_reward(kind):
    def rollout(**options):
        task = Toy(name="toy", episode_len=12, poison="reward", **options)
        engine = SimdEngine(cached_kernels(task)) if kind == "simd" else XlaEngine(task)
        return RolloutFactory(task, engine, len(HEADS)).rollout(POLICY, records=True)

    scalar, vector = rollout(), rollout(multi_objective=True)
    one, two = (each.play(HEADS, CONTEXT, True) for each in (scalar, vector))
    failed = np.isinf(one.fitness)
    assert failed.any() and not failed.all() and np.ptp(one.steps[~failed])
    assert two.fitness.shape == (len(HEADS), *vector.fields["fitness"].shape) == (len(HEADS), 2)
    np.testing.assert_allclose(two.fitness[:, 0], one.fitness, rtol=1e-5)
    ups = [rows["action"][:, 1].sum() if len(rows) else -np.inf for rows in one.transitions]
    np.testing.assert_allclose(two.fitness[:, 1], ups, atol=1e-5)
    for ours, theirs in zip(two.transitions, one.transitions, strict=True):
        expected = np.column_stack([theirs["reward"], theirs["action"][:, 1]])
        np.testing.assert_allclose(ours["reward"], expected, atol=1e-5)
        assert ours["done"].tolist() == theirs["done"].tolist()
    head = HEADS[failed.argmin()]
    for ours, theirs in zip(vector.trace(head, CONTEXT), scalar.trace(head, CONTEXT), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("words", [["emitter=ME"], ["emitter=Ref-PGA-ME"], ["framework=GA"]])
def test_a_method_for_one_objective_points_to_mome(catalog, words):
    with pytest.raises(Refusal, match=r"2 objectives.*emitter=MOME"):
        configure(catalog, "task=hopper_uni", "task.multi_objective=true", *words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("task=ant_omni task.multi_objective=true", "ant_omni gives no reward for speed"),
        ("task=humanoid_omni task.multi_objective=true", "gives no reward for speed"),
        ("task=antmaze task.multi_objective=true", "gives no reward for speed"),
        ("task=dcrl_ant_uni task.multi_objective=true", "clips its rewards at 0"),
        ("task.reference_point=[0,0]", "needs emitter=MOME"),
        ("task.multi_objective=true task.reference_point=[0]", "1 values.*has 2 objectives"),
    ],
)
def test_objectives_without_a_meaning_are_refused(catalog, words, message):
    with pytest.raises(Refusal, match=message):
        task_of(catalog, *words.split())


def test_a_robot_with_two_objectives_is_another_task(catalog):
    plain, task = (task_of(catalog, f"task.multi_objective={on}") for on in ("false", "true"))
    assert (plain.label, task.label) == ("walker2d_uni", "walker2d_uni (multi-objective)")
    assert plain.identity() != task.identity() and not plain.spec.reference_point
    given = task_of(catalog, "task.multi_objective=true", "task.reference_point=[-5,-0.5]")
    assert given.spec.reference_point == (-5, -0.5)
