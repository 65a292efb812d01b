"""Devices, threads and memory, on made-up machines."""

import dataclasses
import resource
import threading

import jax
import numpy as np
import pytest

from refqd_mpi.cluster.devices import cpu_device
from refqd_mpi.cluster.placement import place
from refqd_mpi.cluster.resources import Resources, _control_group_limits, check_memory, survey
from refqd_mpi.common import randomness
from refqd_mpi.common.cuda_driver import Gpu
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.memory import Need
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.recipes import Offspring
from refqd_mpi.evaluator.worker import Worker
from refqd_mpi.rollout.engines import SimdEngine, cached_kernels
from refqd_mpi.rollout.factory import RolloutFactory
from tests.support.jobs import configure, run_job, small

GB = 10**9
MACHINE = Resources("a", "x86", list(range(8)), None, [], 13, 16 * GB, 4 * GB)


def cards(names, **changes):
    """Return a GPU for each letter, numbered from 0 as a rank would see them."""
    card = Gpu(0, "", "H100", 16 << 30, 9.0, 13.0)._replace(**changes)
    return [card._replace(number=number, uuid=name) for number, name in enumerate(names)]


def machine(**changes):
    return dataclasses.replace(MACHINE, **changes)


def one_node(choice, resources, *learns):
    return place(choice, [list(range(len(resources)))], resources, *learns)


@pytest.mark.parametrize(
    ("resources", "threads", "in_turn", "meanwhile"),
    [
        ([machine()], [8], 8, 8),
        ([machine()] * 3, [2, 2, 2], 8, 4),
        ([machine(cores=[0, 1])] * 5, [1] * 5, 1, 1),
        ([machine(cores=[0, 1, 2]), machine(cores=[3])], [3, 1], 3, 3),
        ([machine(core_limit=3)] * 2, [3, 3], 6, 3),
    ],
)
def test_threads_follow_the_cores_and_the_learner_gets_the_spare_ones(
    resources, threads, in_turn, meanwhile
):
    assert [placement.threads for placement in one_node("cpu", resources)] == threads
    assert one_node("cpu", resources, "in turn")[0].learner_threads == in_turn
    assert one_node("cpu", resources, "meanwhile")[0].learner_threads == meanwhile


def bound(*cores):
    return [machine(cores=list(own)) for own in cores]


@pytest.mark.parametrize(
    ("resources", "options", "team", "threads"),
    [
        ([machine()] * 8, ["in turn"], range(8), 1),
        ([machine()] * 8, ["meanwhile"], range(8), 1),
        ([machine()] * 8, ["never"], [0], 1),
        (bound(*[range(48)] * 48), ["in turn"], range(8), 1),
        ([machine()] * 4, ["in turn"], range(4), 1),
        ([machine()] * 2, ["in turn"], [0], 8),
        (bound(*[[0, 1]] * 8), ["in turn"], [0, 1], 1),
        (bound(*[[0, 1]] * 8), ["meanwhile"], [0], 1),
        (bound([0], [0], [1], [1]), ["in turn"], [0, 2], 1),
        (bound(*[[0, 1]] * 8), ["meanwhile", 5], range(5), 1),
        ([machine()] * 2, ["in turn", 5], [0, 1], 1),
        ([machine()] * 2, ["in turn", 1], [0], 1),
    ],
)
def test_the_learners_team_has_a_core_for_each_member_unless_its_size_is_set(
    resources, options, team, threads
):
    placements = one_node("cpu", resources, *options)
    assert {tuple(placement.team) for placement in placements} == {tuple(team)}
    assert placements[0].learner_threads == threads


def test_the_learners_team_is_on_one_node_and_not_beside_a_gpu():
    placements = place("cpu", [[0, 2], [1, 3]], bound([0], [0], [1], [1]), "in turn", 4)
    assert [list(placement.team) for placement in placements] == [[0, 2], [0], [0, 2], [0]]
    assert list(one_node("learner_gpu", [machine(gpus=cards("a"))] * 8, "in turn")[0].team) == [0]


def test_memory_is_counted_by_node():
    needs = [
        Need("A", 9 * GB, "root", "a"),
        Need("B", 3 * GB, "node", "b"),
        Need("C", GB, "rank", "c"),
    ]
    check_memory(needs, [[0, 1, 2, 3], list(range(4, 17))], [machine()] * 17)
    with pytest.raises(
        Refusal, match=r"17 GB of memory on a, which has 16 GB.*9 GB for A: lower a"
    ):
        check_memory(needs, [[0, 1, 2, 3, 4]], [machine()] * 5)
    check_memory(needs, [[0]], [machine(shared_memory=GB)])
    with pytest.raises(Refusal, match="/dev/shm"):
        check_memory(needs, [[0, 1]], [machine(shared_memory=GB)] * 2)


def test_a_limit_on_each_process_is_counted_by_rank():
    needs = [Need("A", 3 * GB, "root", "a"), Need("B", 2 * GB, "node", "b")]
    needs.append(Need("C", GB, "rank", "c"))

    def check(option, *limits):
        resources = [machine(process_limits={option: limit * GB}) for limit in limits]
        check_memory(needs, [range(len(limits))], resources)

    check("-v", 6, 3)
    check("-d", 4, 1)  # Shared memory is no data.
    with pytest.raises(Refusal, match=r"3 GB of memory in rank 1 under ulimit -v, which has 2 GB"):
        check("-v", 6, 2)
    with pytest.raises(Refusal, match=r"6 GB .*for A: lower a, or raise ulimit -d"):
        check("-d", 5)


@pytest.mark.parametrize(("kind", "option"), [("RLIMIT_AS", "-v"), ("RLIMIT_DATA", "-d")])
def test_ulimit_is_found(kind, option):
    before = resource.getrlimit(kind := getattr(resource, kind))
    resource.setrlimit(kind, (900 * GB, before[1]))
    try:
        assert 800 * GB < survey().process_limits[option] <= 900 * GB
    finally:
        resource.setrlimit(kind, before)


def test_a_schedulers_memory_limit_is_found(tmp_path):
    (tmp_path / "job/step/task_0").mkdir(parents=True)
    for folder, limit in (("job", "5000"), ("job/step", "max"), ("job/step/task_0", "70")):
        (tmp_path / folder / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "membership").write_text("0::/job/step/task_0\n")
    assert list(_control_group_limits(tmp_path / "membership", tmp_path)) == [5000]


def test_a_memory_limit_is_found_where_controllers_are_mounted_together(tmp_path):
    (tmp_path / "cpu,memory/job").mkdir(parents=True)
    (tmp_path / "cpu,memory/job/memory.limit_in_bytes").write_text("5000\n")
    (tmp_path / "membership").write_text("3:cpu,memory:/job\n2:pids:/job\n")
    assert list(_control_group_limits(tmp_path / "membership", tmp_path)) == [5000]


def test_a_rank_with_several_devices_uses_them_all_and_gets_the_same_bits(world, catalog):
    workload = configure(catalog, *small("ME"))[1].workload
    engine = SimdEngine(cached_kernels(workload.task))
    groups, seeds = [Offspring.without_parents("random", 30)], randomness.keys(0, "test", 0, 30)
    context = {"trunk": np.zeros(0, np.float32), "start_key": seeds[0]}

    def fitness_on(devices):
        rollout, used = (
            RolloutFactory(workload.task, engine, 5).rollout(workload.policy, False),
            set(),
        )
        play, together = rollout.play, threading.Barrier(len(devices), timeout=60)

        def play_together(*arguments):
            together.wait()
            used.add(id(jax.config.jax_default_device))
            return play(*arguments)

        rollout.play = play_together
        evaluator = Evaluator(world, Worker(world, workload, rollout, devices))
        fitness = evaluator.evaluate(workload.operators.recipes(groups, seeds), context).fitness
        evaluator.close()
        assert used == set(map(id, devices))
        return fitness

    several = fitness_on([cpu_device() for _ in range(3)])
    np.testing.assert_array_equal(several, fitness_on(jax.devices()))


@pytest.mark.slow
def test_a_gpu_that_jax_cannot_start_is_an_error_and_not_a_silent_cpu():
    start = "from refqd_mpi.cluster.devices import *; start_jax(Placement(1, [99], True))"
    assert "errors.Failure: JAX " in run_job(program=("-c", start), status=1).stderr
