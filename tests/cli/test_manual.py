"""The manual's terminal sessions are what the commands print. `$ cat FILE` makes the file."""

import re
import shlex
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["commands.md", "score.md"])
def test_console_examples(crossent, page):
    blocks = re.findall(r"```console\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    steps = [step.partition("\n") for block in blocks for step in re.split(r"(?m)^\$ ", block)[1:]]
    assert steps
    for command, _, shown in steps:
        program, *arguments = shlex.split(command)
        if program == "cat":
            Path(*arguments).write_text(shown, "utf-8", newline="")
            continue
        assert program == "crossent"
        outcome = crossent(*arguments)
        pattern = re.escape(shown).replace(re.escape("...\n"), "(?s:.*)")
        assert re.fullmatch(pattern, outcome.out + outcome.err), outcome.out + outcome.err
