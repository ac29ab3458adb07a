"""`crossent.evaluate` loads each function on first use, and still shows them all to tools."""

import inspect
import subprocess
import sys

import pytest

from crossent import evaluate

WITHOUT_EXTRAS = """
import pydoc, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "matplotlib", "pandas", "jax"]))
import crossent.evaluate
print(pydoc.render_doc(crossent.evaluate, renderer=pydoc.plaintext))
"""


def output_of(program):
    return subprocess.check_output([sys.executable, "-X", "utf8", "-c", program], encoding="utf-8")


def test_help_describes_every_function_without_the_extras():
    page = output_of(WITHOUT_EXTRAS)
    for name in evaluate.__all__:
        assert f"\n    {name}(" in page
        assert inspect.getdoc(getattr(evaluate, name)).splitlines()[0] in page
    assert "__getattr__" not in page


@pytest.mark.parametrize(
    ("name", "unwanted"),
    [
        ("explain_softmax", {"pyarrow", "torch", "crossent.evaluate.language_model"}),
        ("score", {"torch", "crossent.evaluate.language_model"}),
        ("score_text", {"pyarrow", "torch", "crossent.evaluate.predictions"}),
    ],
)
def test_a_function_does_not_load_what_another_needs(name, unwanted):
    loaded = output_of(f"import sys; from crossent.evaluate import {name}; print(*sys.modules)")
    assert not unwanted & set(loaded.split())


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'scores'"):
        evaluate.scores  # noqa: B018


def test_type_checkers_are_given_the_same_functions():
    """They follow the imports under `TYPE_CHECKING`, which never run otherwise."""
    namespace = {"__name__": evaluate.__name__}
    exec(inspect.getsource(evaluate).replace("if TYPE_CHECKING:", "if True:"), namespace)
    assert "__getattr__" not in namespace
    for name in evaluate.__all__:
        assert namespace[name] is getattr(evaluate, name)
