"""`crossent lm`: a language model's score on texts, completions, chats and choices."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from crossent.cli import lm_page, lm_report
from crossent.cli.options import EncodingOption, JsonOption, Unit
from crossent.cli.progress import progress_bar
from crossent.cli.render import print_note
from crossent.evaluate.language_model import score_text
from crossent.evaluate.language_model.documents import read_documents
from crossent.evaluate.language_model.windows import check_windows
from crossent.extras import needs_extra


class Protocol(StrEnum):
    ROLLING = "rolling"
    HF = "hf"


class By(StrEnum):
    TOKEN = "token"
    WORD = "word"
    CHAR = "char"


class Format(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"


def _count(help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="N", min=1, help=help)
    return option


def lm(
    model: Annotated[str, typer.Argument(help="A language model or adapter: name or folder.")],
    file: Annotated[str, typer.Argument(help="Plain text or JSON Lines; - for standard input.")],
    protocol: Annotated[
        Protocol,
        typer.Option(
            help="lm-evaluation-harness's windows, or the Hugging Face guide's.",
            case_sensitive=False,
        ),
    ] = Protocol.ROLLING,
    context: Annotated[int | None, _count("Tokens in a window; by default the most.")] = None,
    stride: Annotated[int | None, _count("Tokens between windows; by default the context.")] = None,
    by: Annotated[
        By | None, typer.Option(help="List the surprisal of each.", case_sensitive=False)
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the text, shaded by surprisal.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL2", help="Compare a model of the same vocabulary.")
    ] = None,
    against_dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="Compare the model, or MODEL2, in this type.")
    ] = None,
    format: Annotated[
        Format | None, typer.Option(help="By default, from the file's name.", case_sensitive=False)
    ] = None,
    field: Annotated[
        str | None, typer.Option(metavar="NAME", help="The one field of JSON Lines to read.")
    ] = None,
    encoding: EncodingOption = "utf-8",
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="A tokenizer, if the model has none.")
    ] = None,
    batch_size: Annotated[int | None, _count("The most windows to run at once.")] = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as cpu or cuda:1; by default a GPU.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="By default float32 on a CPU, and as stored on a GPU."),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run code that comes with the model.")
    ] = False,
    unit: Annotated[
        Unit, typer.Option(help="The unit of surprisal and divergence.", case_sensitive=False)
    ] = Unit.BITS,
    as_json: JsonOption = False,
) -> None:
    """Measure a language model on texts, completions, chats or choices.

    A JSON line has "text"; "prompt" and "completion"; "prompt", "choices" and "answer"; or
    "messages".
    """
    check_windows(protocol, context, stride)
    if os.path.isfile(model):
        raise ValueError(f"{model} is a file; give the model's name or folder, then the text")
    source = sys.stdin.buffer if file == "-" else file
    documents = read_documents(source, format=format, field=field, encoding=encoding)
    if html is not None:
        _check_destination(html, file)

    _quiet_transformers()
    with progress_bar("Scoring") as progress:
        result = score_text(
            model,
            documents,
            tokenizer=tokenizer,
            against=against,
            against_dtype=against_dtype,
            protocol=protocol.value,
            context=context,
            stride=stride,
            batch_size=batch_size,
            device=device,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            needs_spans=by is not None or html is not None,
            progress=progress,
        )
    for note in lm_report.notes(result):
        print_note(note)
    (lm_report.print_as_json if as_json else lm_report.print_report)(result, by, unit)
    if html is not None:
        title = "standard input" if file == "-" else Path(file).name
        with html.open("w", encoding="utf-8", errors="backslashreplace", newline="") as page:
            page.writelines(lm_page.render(result, title, by or By.TOKEN, unit))


def _check_destination(page: Path, file: str) -> None:
    """Refuse now what would otherwise fail, or lose the text, after a long run."""
    if page.is_dir() or not page.parent.is_dir():
        raise ValueError(f"--html {page} must be a file in a folder that exists")
    if not os.access(page if page.exists() else page.parent, os.W_OK):
        raise ValueError(f"--html {page} cannot be written: permission denied")
    if file != "-" and page.exists() and page.samefile(file):
        raise ValueError(f"--html {page} would overwrite the text")


def _quiet_transformers() -> None:
    """Its warnings are either errors here or beside the point, and its bars fill logs."""
    with needs_extra("hf"):
        from transformers.utils import logging
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    if not sys.stderr.isatty():
        logging.disable_progress_bar()  # type: ignore[no-untyped-call]
