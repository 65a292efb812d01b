"""Finds what users define in their own modules, and points at their lines when it fails."""

import contextlib
import hashlib
import importlib
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from refqd_mpi.common.errors import Refusal, nearest
from refqd_mpi.common.paths import start_folder

_NAME = r"[^\W\d]\w*"
IN_MEMORY = "in_memory"
"""The module of the definitions that a program has given the library as objects."""


def is_import_path(name: str) -> bool:
    """Return whether a name has the form `package.module:name`."""
    return re.fullmatch(rf"{_NAME}(\.{_NAME})*:{_NAME}", name) is not None


def find(path: str, *kinds: type) -> Any:
    """Return the definition at `module:name`, which must be of one of the `kinds`."""
    module, name = import_module_of(path), path.partition(":")[2]
    if isinstance(found := getattr(module, name, None), kinds):
        return found
    wanted = " or ".join(f"refqd_mpi.{kind.__name__}" for kind in kinds)
    if hasattr(module, name):
        raise Refusal(f"{path} should be a {wanted}, and is of type {type(found).__name__}")
    offered = [key for key, value in vars(module).items() if isinstance(value, kinds)]
    guess = nearest(name, offered) or next(iter(offered), None)
    hint = f"Did you mean {module.__name__}:{guess}?" if guess else f"It defines no {wanted}"
    raise Refusal(f"{path}: {getattr(module, '__file__', None)} has no {name}. {hint}")


def source_digest(path: str) -> str:
    """Return a digest of the file of the module that `path` names."""
    module, name = import_module_of(path), path.partition(":")[2]
    if module.__name__ == IN_MEMORY:
        return str(module.__versions__[name])
    file = getattr(module, "__file__", None)
    return short_digest(Path(file).read_bytes() if file and os.path.isfile(file) else b"")


def short_digest(source: bytes) -> str:
    """Return the twelve hexadecimal digits by which a run records a file's version."""
    return hashlib.sha256(source).hexdigest()[:12]


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    """Turn an error or a `sys.exit` of the user's code into a `Refusal` that names their line."""
    try:
        yield
    except Refusal:
        raise
    except SyntaxError as error:
        raise Refusal(f"{error.filename}, line {error.lineno}: {_what(error)}") from None
    except (Exception, SystemExit) as error:
        raise Refusal(blame(error, path)) from None


def blame(error: BaseException, otherwise: str) -> str:
    """Return one line on `error`, which begins with the user's line if it came through one."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    place = users_line((frame.filename, frame.lineno) for frame in frames)
    return f"{place or otherwise}: {_what(error)}"


def _what(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        code = "" if error.code is None else repr(error.code)
        return f"it called sys.exit({code}), which a task or an emitter must not"
    text = error.msg if isinstance(error, SyntaxError) else str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {text}"


def users_line(frames: Iterable[tuple[str, int | None]]) -> str | None:
    """Return "FILE, line N" for the first (file, line) pair that lies in no library."""
    folders = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "scripts")]
    libraries = ("<", *(f"{folder}{os.sep}" for folder in (*folders, Path(__file__).parents[1])))
    lines = (f"{file}, line {line}" for file, line in frames if not file.startswith(libraries))
    return next((line for line in lines if "site-packages" not in line), None)


def import_module_of(path: str) -> Any:
    """Import the module of `module:name`, or raise a `Refusal` that says why that fails."""
    name, _, variable = path.partition(":")
    if name == IN_MEMORY and not hasattr(sys.modules.get(name), variable):
        raise Refusal(
            f"{path} was defined in a script or a notebook, and cannot be imported. Give the "
            "library the definition itself, as in load(folder, task=...); a command needs one "
            "that a module holds"
        )
    if str(start_folder()) not in sys.path:  # As under `python -m`, but behind everything else.
        sys.path.append(str(start_folder()))
    with blaming(path):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    advice = "leave out .py" if name.endswith(".py") else "start in its folder, or set PYTHONPATH"
    raise Refusal(f"{path}: there is no module {name}; {advice}")
