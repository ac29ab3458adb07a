import os
import subprocess
import sys
from pathlib import Path

import pytest


def run_python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize("back_end", ["tensorflow", "jax", "torch"])
def test_sequence_loss_trains_and_is_saved(back_end, tmp_path):
    script = Path(__file__).with_name("keras_checks.py")
    done = run_python(script, tmp_path, KERAS_BACKEND=back_end, KERAS_HOME=str(tmp_path))
    assert done.returncode == 0, done.stderr[-3000:]


def test_no_framework_is_imported_and_a_missing_one_gives_the_install_command():
    program = """
import sys, crossent
crossent.information([0.5])
assert not {"jax", "tensorflow", "keras", "torch"} & set(sys.modules)
sys.modules["keras"] = None
crossent.keras
"""
    assert run_python("-c", program).stderr.endswith('pip install ".[keras]"\n')
