"""The `crossent` command, which parses options, calls `crossent.evaluate` and prints the result.

`app.py` gathers the commands, which are `explain.py`, `score.py`, `entropy.py` and `lm.py`. Their
longer reports, plots and pages are in the modules named after them. `options.py`, `render.py`,
`progress.py` and `errors.py` serve all four.
"""

from crossent.cli.app import main

__all__ = ["main"]
