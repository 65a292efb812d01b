"""A run to resume, taken from the unbroken run, which spares playing its first part twice."""

import shutil
from unittest import mock

from refqd_mpi.run.checkpoints import Checkpoints


def train_and_copy(train, words, folder, generation, copy):
    """Train into `folder`, and `copy` it as a kill would leave it after saving that generation."""
    save = Checkpoints.save

    def save_and_copy(checkpoints, checkpoint, previous):
        save(checkpoints, checkpoint, previous)
        if checkpoint.generation == generation:
            shutil.copytree(folder, copy)

    with mock.patch.object(Checkpoints, "save", save_and_copy):
        train(*words, f"checkpoint_generations={generation}", f"out={folder}")
    assert copy.exists()
