"""Every file in configs/emitter/ is held to the contract. `-k NAME` runs only that preset."""

import functools
import shutil

import pytest

from refqd_mpi.cli.commands import COMMANDS
from refqd_mpi.config.catalog import Catalog
from tests.support import contract
from tests.support.jobs import TWO_NODES, configure, run_job

pytestmark = pytest.mark.slow

PRESETS = [*Catalog().choices("emitter"), "tests.support.own_functions:noisy"]
PRESETS += [f"tests.support.own_emitters:{name}" for name in ("careless", "mixed", "modern")]
each_preset = pytest.mark.parametrize("preset", PRESETS)

RUN_FAULTS = {
    "counts_children": (contract.check_children_are_repeatable, r"other \['children'\]"),
    "counts_batches": (contract.check_children_are_repeatable, "other .'recipes'"),
    "mixes_up_slots": (contract.check_slots_are_valid, "unearned scores"),
    "recompiles": (contract.check_nothing_is_compiled_after_generation_2, "late: {3: "),
}
RESUME_FAULTS = {"reads_the_rank": "another node built", "forgets": "qd_score"}
ARCHIVE_FAULTS = {
    "repeats_a_slot": "in use twice",
    "invents_a_slot": "out of range",
    "overflows": "than the capacity",
    "reverses_its_slots": "do not begin",
    "mixes_up_slots": "another's score",
    "changes_in_place": "add changed the archive",
    "keeps_failures": "a failure was kept",
    "restores_nothing": "restore differs",
}


@pytest.fixture(scope="module")
def catalog(catalog, tmp_path_factory):
    """The tests' configs, and a preset for each fault. `sound` has none."""
    folder = shutil.copytree(catalog.folder, tmp_path_factory.mktemp("contract") / "configs")
    for fault in ("sound", *RUN_FAULTS, *RESUME_FAULTS, *ARCHIVE_FAULTS):
        text = f"_target_: tests.support.broken.BrokenSettings\nname: {fault}\nfault: {fault}\n"
        (folder / "emitter" / f"{fault}.yaml").write_text(text)
    return Catalog(folder, COMMANDS)


@pytest.fixture(scope="module")
def words_of(catalog):
    return functools.cache(lambda preset: contract.tiny(preset, catalog))


@pytest.fixture(scope="module")
def record_of(words_of, world, catalog, tmp_path_factory):
    """Each preset runs once, in this process, when it is first asked for."""

    @functools.cache
    def record_of(preset):
        folder = tmp_path_factory.mktemp("unbroken")
        return contract.recorded_run(words_of(preset), folder, world, catalog)

    return record_of


@pytest.fixture(scope="module")
def resumed(request, record_of, catalog, tmp_path_factory):
    """The folders in which one job of 3 ranks went on from each selected preset's checkpoint."""
    items = [item for item in request.session.items if item.module is request.module]
    presets = [item.callspec.params["preset"] for item in items if "resumed" in item.fixturenames]
    folders, words = {preset: tmp_path_factory.mktemp("resumed") for preset in presets}, []
    checkpoint = f"checkpoints/generation-{contract.SAVED_AT:08}.npz"
    for preset, folder in folders.items():
        (folder / "checkpoints").mkdir()
        shutil.copy(record_of(preset).folder / checkpoint, folder / checkpoint)
        words += [*record_of(preset).words, f"generations={contract.LAST}", f"out={folder}", "::"]
    run_job(*words, ranks=3, env=TWO_NODES | {"TEST_CONFIGS": str(catalog.folder)}, forked=True)
    return folders


@each_preset
def test_the_archive_is_immutable_leaves_failures_out_and_keeps_track(words_of, catalog, preset):
    contract.check_archive(configure(catalog, *words_of(preset))[0])


@each_preset
def test_children_are_repeatable(record_of, preset):
    contract.check_children_are_repeatable(record_of(preset))


@each_preset
def test_slots_are_valid_and_hold_the_genotypes_that_earned_their_scores(record_of, preset):
    contract.check_slots_are_valid(record_of(preset))


@each_preset
def test_nothing_is_compiled_after_generation_2(record_of, preset):
    contract.check_nothing_is_compiled_after_generation_2(record_of(preset))


@pytest.mark.parametrize("preset", [*PRESETS, "sound"])
def test_resumed_on_3_ranks_it_has_the_bits_of_the_whole_run_on_1(record_of, resumed, preset):
    contract.check_resumed_run(record_of(preset), resumed[preset])


@pytest.mark.parametrize("preset", ARCHIVE_FAULTS)
def test_a_broken_archive_is_caught(words_of, catalog, preset):
    with pytest.raises(AssertionError, match=ARCHIVE_FAULTS[preset]):
        contract.check_archive(configure(catalog, *words_of(preset))[0])


@pytest.mark.parametrize("preset", RUN_FAULTS)
def test_a_broken_run_is_caught(record_of, preset):
    record, (check, message) = record_of(preset), RUN_FAULTS[preset]
    with pytest.raises(AssertionError, match=message):
        check(record)


@pytest.mark.parametrize("preset", RESUME_FAULTS)
def test_a_broken_resume_is_caught(record_of, resumed, preset):
    with pytest.raises(AssertionError, match=RESUME_FAULTS[preset]):
        contract.check_resumed_run(record_of(preset), resumed[preset])
