"""Writes a video that plays in real time, as a GIF or, through ffmpeg, as MP4."""

import contextlib
import io
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from refqd_mpi.common.errors import Failure, Refusal
from refqd_mpi.tasks.base import Video

_FRAMES_PER_SECOND = 25


def require_encoder(suffix: str) -> None:
    """Raise a `Refusal` if this machine cannot write files with that suffix."""
    if suffix == ".mp4" and not shutil.which("ffmpeg"):
        raise Refusal(
            "an .mp4 needs the program ffmpeg, which is not on PATH; a .gif needs nothing"
        )


def encode(video: Video, suffix: str, start: int, end: int) -> bytes:
    """Return the bytes of a .gif or an .mp4 file of the steps from `start` to `end`."""
    each = 1 / (_FRAMES_PER_SECOND * video.seconds_per_picture)
    steps = [*np.arange(start, end, each).astype(int).tolist(), end]
    first, others = video.draw(steps[0]), map(video.draw, steps[1:])
    if suffix == ".gif":
        output = io.BytesIO()
        options = {"duration": 1000 // _FRAMES_PER_SECOND, "loop": 0}
        first.save(output, "GIF", save_all=True, append_images=others, **options)
        return output.getvalue()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as messages:
        source = f"-f rawvideo -pix_fmt rgb24 -s {first.width}x{first.height} -i -"
        program = f"ffmpeg -v error -r {_FRAMES_PER_SECOND} {source} -pix_fmt yuv420p".split()
        path = Path(folder, "video.mp4")
        encoder = subprocess.Popen([*program, path], stdin=subprocess.PIPE, stderr=messages)
        assert encoder.stdin is not None
        with contextlib.suppress(BrokenPipeError), encoder.stdin:
            encoder.stdin.write(first.tobytes())
            encoder.stdin.writelines(picture.tobytes() for picture in others)
        if encoder.wait():
            messages.seek(0)
            raise Failure(f"ffmpeg failed: {messages.read().decode(errors='replace').strip()}")
        return path.read_bytes()
