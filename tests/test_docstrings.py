"""`help()` is enough to use anything public: it describes every parameter, and its example runs."""

import dataclasses
import doctest
import importlib
import inspect
import re

import numpy as np
import pytest

PACKAGES = [
    "crossent",
    *(f"crossent.{name}" for name in ("torch", "keras", "hf", "trl", "evaluate")),
]


def sections(documented):
    """Each section of a Google-style docstring, by its heading. It must open with a summary."""
    assert documented.__doc__, f"{documented.__name__} has no docstring"
    summary, *parts = re.split(r"^(\w+):\n", inspect.cleandoc(documented.__doc__), flags=re.M)
    assert summary.strip()
    return dict(zip(parts[::2], parts[1::2], strict=True))


def described(section):
    """The names before the colon of each entry. An entry may group several, over several lines."""
    entries = re.findall(r"^    ([\w*][\w*,\s]*): \S", section, flags=re.M)
    return sorted(name for entry in entries for name in re.findall(r"\w+", entry))


def check_parameters(documented, function):
    parameters = inspect.signature(function).parameters.keys() - {"self", "cls"}
    assert described(sections(documented).get("Args", "")) == sorted(parameters)


def check_function(function):
    check_parameters(function, function)
    if inspect.signature(function).return_annotation not in (None, "None"):
        assert "Returns" in sections(function)


def check_class(cls):
    if hasattr(cls, "_fields") or dataclasses.is_dataclass(cls):
        fields = [name for name in inspect.signature(cls).parameters if not name.startswith("_")]
        assert set(fields) <= set(described(sections(cls)["Attributes"]))
    elif not issubclass(cls, Exception):
        check_parameters(cls, cls.__init__)
        assert ">>>" in sections(cls)["Example"]
    for name in vars(cls):
        member = getattr(cls, name)
        if name.startswith("_") or not inspect.isroutine(member):
            continue
        # The base class describes the parameters of a method that is overridden.
        is_override = any(hasattr(base, name) for base in cls.__bases__)
        if is_override or not callable(member):  # A cached property counts as a routine.
            assert member.__doc__, f"{name} has no docstring"
        else:
            check_function(member)


def run_examples(documented, package):
    """They run with the names of their own module, and the package's public ones."""
    names = {name: getattr(package, name) for name in package.__all__}
    names |= vars(inspect.getmodule(documented))
    for test in doctest.DocTestFinder().find(documented, globs=names):
        with np.printoptions():
            assert not doctest.DocTestRunner().run(test).failed


def public_names():
    for package in PACKAGES:
        for name in importlib.import_module(package).__all__:
            yield pytest.param(package, name, id=f"{package}.{name}")


@pytest.mark.parametrize(("package", "name"), list(public_names()))
def test_help_is_enough(package, name, tmp_path, monkeypatch):
    package = importlib.import_module(package)
    assert name in dir(package)  # Otherwise `help(package)` would not show it.
    documented = getattr(package, name)
    if inspect.isclass(documented):
        check_class(documented)
    else:
        check_function(documented)
        assert "Raises" in sections(documented) or not inspect.signature(documented).parameters
        assert ">>>" in sections(documented)["Example"]
    monkeypatch.chdir(tmp_path)
    run_examples(documented, package)
