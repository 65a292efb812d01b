"""`python -m refqd_mpi` with the tests' configs. Runs separated by `::` share one start-up."""

import gc
import importlib
import itertools
import os
import sys
from pathlib import Path

from refqd_mpi.cli.commands import COMMANDS
from refqd_mpi.cli.main import main
from refqd_mpi.cluster.environment import prepare_environment
from refqd_mpi.config.catalog import Catalog

if __name__ == "__main__":
    configs = Path(os.environ["TEST_CONFIGS"])
    if "::" not in sys.argv:
        sys.exit(main(config_folder=configs))
    prepare_environment()
    gc.set_threshold(50_000)  # Importing and tracing make millions of objects.
    from refqd_mpi.cluster.world import World

    if "TEST_HASTY" in os.environ:
        importlib.import_module("tests.support.hasty").unoptimised().start()
    if "TEST_EQUAL_SHARES" in os.environ:  # All children cost alike, whatever their timings.
        costs = importlib.import_module("refqd_mpi.evaluator.costs").Costs
        costs.learn, costs.costly_seconds = lambda *_: None, 0.0
    world = World()
    try:
        for separates, words in itertools.groupby(sys.argv[1:], lambda word: word == "::"):
            if not separates:
                words = list(words)
                name = words.pop(0) if words[0] in COMMANDS else "train"
                command = importlib.import_module(f"refqd_mpi.cli.{name}")
                assert command.run(world, words, Catalog(configs)) == 0
        world.leave()
    except Exception as error:
        world.watch.fail(error)
