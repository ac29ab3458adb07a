"""Type checkers know which kind of array each function returns, and check its options."""

import inspect
import json
import shutil
import subprocess
import sys
import sysconfig
import typing
import venv
from pathlib import Path

import numpy as np
import pytest

import crossent
from crossent.array_types import ArrayT

PROGRAMS = Path(__file__).with_name("typed")
COMMANDS = {
    "mypy": ["mypy", "--strict", "--python-executable"],
    "pyright": ["pyright", "--warnings", "--pythonpath"],
}


def install(environment, packages):
    """Make a virtual environment that holds only links to some folders, and give its Python."""
    venv.create(environment, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    for package in packages:
        (site / package.name).symlink_to(package)
    return environment / "bin" / "python"


@pytest.mark.parametrize("checker", COMMANDS)
@pytest.mark.parametrize("program", ["with_numpy_alone", "with_frameworks"])
def test_a_users_program(program, checker, tmp_path, monkeypatch):
    packages = [Path(crossent.__file__).parent, Path(np.__file__).parent]
    if program == "with_frameworks":
        packages += [packages[1].with_name(name) for name in ("torch", "jax", "jaxlib")]
    python = install(tmp_path / ".venv", packages)
    shutil.copy(PROGRAMS / f"{program}.py", tmp_path / "program.py")
    settings = {"reportUnnecessaryTypeIgnoreComment": True}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # It would look for a newer version.

    command = [sys.executable, "-m", *COMMANDS[checker], python, "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_function_of_arrays_returns_the_kind_that_it_takes():
    names = set(crossent.__all__) - {"get_num_threads", "set_num_threads"}
    functions = filter(inspect.isfunction, (getattr(crossent, name) for name in names))
    for function in functions:
        first, *_, result = typing.get_type_hints(function).values()
        assert first.__parameters__ == (ArrayT,), function.__name__
        assert result is ArrayT or result.__parameters__ == (ArrayT,), function.__name__
