"""The ME emitter, with faults on the ranks that the environment names."""

import dataclasses
import os
import signal
import time

import numpy as np

from refqd_mpi.cluster.launcher import launched_rank
from refqd_mpi.emitters.genetic import GeneticEmitter, GeneticSettings
from refqd_mpi.evaluator.worker import Worker


def _afflicted(fault):
    return str(launched_rank()) in os.environ.get(f"FAULT_{fault}", "").split(",")


class _Emitter(GeneticEmitter):
    def ask(self, state, archive, streams):
        if _afflicted("SLOW") and streams.generation == 2:
            print("idle", flush=True)
            time.sleep(4)
        return super().ask(state, archive, streams)


class FaultySettings(GeneticSettings):
    def build(self, spec, policy):
        emitter = _Emitter(self, self.env_batch_size)
        sound = emitter.operators["iso_line"]

        def build(parents, seeds, context):
            if _afflicted("RAISE"):
                raise ZeroDivisionError("the operator broke")
            if _afflicted("DIE"):
                os.kill(os.getpid(), signal.SIGKILL)
            if _afflicted("FREEZE"):
                os.kill(os.getpid(), signal.SIGSTOP)
            return sound.build(parents, seeds, context)

        if _afflicted("CORRUPT"):
            _corrupt_rebuilds()
        emitter.operators = {"iso_line": dataclasses.replace(sound, build=build)}
        return emitter


def _corrupt_rebuilds():
    """Flip the last bit of one weight, as another processor might."""
    rebuild = Worker._rebuild

    def corrupted(worker, children):
        weights = rebuild(worker, children)
        weights[:, 0] = np.nextafter(weights[:, 0], np.float32(np.inf))
        return weights

    Worker._rebuild = corrupted
