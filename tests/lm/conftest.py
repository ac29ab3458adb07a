import json
import re
from pathlib import Path

import pytest

from crossent.cli import main
from crossent.evaluate.language_model import stream
from lm.tiny import TEXT, save_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("other"), "llama")


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(stream, "_RECORDS", 4)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in a folder that has text.txt. `run.notes` is its standard error."""
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(TEXT)

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main(["lm", *arguments])
        out, run.notes = capsys.readouterr()
        assert stopped.value.code == status, run.notes
        if status:
            assert re.fullmatch("(note: .*\n)*error: .*\n", run.notes)
            return run.notes
        return json.loads(out) if "--json" in arguments else out

    return run
