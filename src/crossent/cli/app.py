"""The commands, gathered into one program.

Every command's module is imported at each start, so each imports its heavy needs (Arrow,
Matplotlib, PyTorch) inside the function that uses them.
"""

import io
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from crossent.cli import entropy, explain, lm, score
from crossent.cli.errors import mistakes_as_messages
from crossent.cli.options import Command

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(cls=Command)(explain.explain)
app.command(cls=score.ScoreCommand)(score.score)
app.command(cls=Command)(entropy.entropy)
app.command(cls=Command)(lm.lm)


def _print_version(wanted: bool) -> None:
    if wanted:
        print("crossent", metadata.version("crossent"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Entropy and cross-entropy of numbers, files and models."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class name that the terminal's encoding lacks must not cost the whole report.
        sys.stdout.reconfigure(errors="backslashreplace")
    with mistakes_as_messages():
        app(arguments, prog_name="crossent")
