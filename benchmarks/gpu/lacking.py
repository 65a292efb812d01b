"""Prints the packages that `measure` needs and this Python lacks, and then fails."""

import re
import shutil
import sys
import tomllib
from importlib.metadata import distributions, entry_points
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    wanted = [*project["project"]["dependencies"], *project["dependency-groups"]["gpu"]]
    names = (re.split(r"[^\w-]", requirement)[0] for requirement in wanted)
    lacking = [name for name in names if not any(distributions(name=name))]
    lacking += ["JAX's CUDA plugin"] * (not entry_points(group="jax_plugins"))
    beside = shutil.which("mpirun", path=Path(sys.executable).parent)
    lacking += ["mpirun"] * (not (beside or shutil.which("mpirun")))
    print(", ".join(lacking))
    sys.exit(bool(lacking))
