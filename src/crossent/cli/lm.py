"""`crossent lm`: a language model's score on texts, completions, chats and choices."""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from crossent.cli import lm_page, lm_report
from crossent.cli.options import EncodingOption, JsonOption, SheetOption, Unit
from crossent.cli.progress import progress_bar
from crossent.cli.render import print_note
from crossent.evaluate.language_model import corpus
from crossent.evaluate.language_model.options import MANIFEST, Options, is_reference, model_suffix
from crossent.evaluate.language_model.output import OWN_KEYS, Output
from crossent.evaluate.language_model.ranks import launched_ranks
from crossent.evaluate.language_model.reading.checks import checked_fields, checked_start
from crossent.evaluate.language_model.reading.files import read_records
from crossent.evaluate.language_model.reading.formats import ReadOptions
from crossent.evaluate.language_model.reading.records import Record
from crossent.extras import needs_extra


class ProtocolChoice(StrEnum):
    """The values of `--protocol`."""

    ROLLING = "rolling"
    HF = "hf"
    LLAMA_CPP = "llama.cpp"


class SpanChoice(StrEnum):
    """The values of `--by`."""

    TOKEN = "token"
    WORD = "word"
    CHAR = "char"


class FormatChoice(StrEnum):
    """The values of `--format`."""

    TEXT = "text"
    JSONL = "jsonl"
    CSV = "csv"


def _count_option(help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="N", min=1, help=help)
    return option


def lm(
    model: Annotated[
        str,
        typer.Argument(help="A model or adapter, a .gguf or .onnx file, or a saved reference."),
    ],
    files: Annotated[
        list[str] | None,
        typer.Argument(help="Texts, JSON Lines, tables or folders; - for standard input."),
    ] = None,
    protocol: Annotated[
        ProtocolChoice | None,
        typer.Option(
            help="The windows of lm-evaluation-harness (the default), of the Hugging Face guide, "
            "or of llama-perplexity.",
            case_sensitive=False,
        ),
    ] = None,
    context: Annotated[
        int | None, _count_option("Tokens in a window; by default the most.")
    ] = None,
    stride: Annotated[
        int | None, _count_option("Tokens between windows; by default the context.")
    ] = None,
    by: Annotated[
        SpanChoice | None, typer.Option(help="List the surprisal of each.", case_sensitive=False)
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the text, shaded by surprisal.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a JSON line a document; run again to resume."),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD", help="Copy this field to the output; may be repeated."),
    ] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="List records that cannot be scored, and go on.")
    ] = False,
    save: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Save a reference, to compare with or distil from."),
    ] = None,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODEL2", help="Compare a model of the same vocabulary; may be repeated."
        ),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw each MODEL2's KL against its size.")
    ] = None,
    against_dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="Compare the model, or MODEL2, in this type.")
    ] = None,
    format: Annotated[
        FormatChoice | None,
        typer.Option(help="By default, from the content and name.", case_sensitive=False),
    ] = None,
    field: Annotated[
        str | None, typer.Option(metavar="NAME", help="The one field or column to read.")
    ] = None,
    encoding: EncodingOption = "utf-8",
    sheet: SheetOption = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="A tokenizer, if the model has none.")
    ] = None,
    batch_size: Annotated[int | None, _count_option("The most windows to run at once.")] = None,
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

    A JSON line or a table's row has "text"; "prompt" and "completion"; "prompt", "choices" and
    "answer"; or "messages". Under torchrun, the processes share the documents.
    """
    files, keep = files or [], keep or []
    _check_inputs(model, files, format or field or sheet)
    options = Options(
        tokenizer=tokenizer,
        against=against,
        against_dtype=against_dtype,
        protocol=protocol and protocol.value,
        context=context,
        stride=stride,
        batch_size=batch_size,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        needs_spans=by is not None or html is not None,
        skip_bad=skip_bad,
    ).checked(model)
    _check_keep(keep, has_destination=bool(output or save))
    if plot is not None:
        from crossent.cli import lm_plot

        lm_plot.check(plot, has_candidates=bool(options.against))

    with (
        launched_ranks() as ranks,
        progress_bar("Scoring", "tokens", shown=ranks.is_leader) as progress,
    ):
        options = replace(options, device=ranks.own_device(device))
        records: Iterator[Record] | None = None
        if ranks.is_leader:
            _check_destinations({"--html": html, "--output": output, "--plot": plot}, files)
        if ranks.is_leader and files:
            results = [path for path in (html, output, plot, save) if path is not None]
            reading = ReadOptions(format, field, encoding, sheet)
            records = read_records(files, reading, keep=keep, results=results)
            records = checked_start(checked_fields(records, keep), options)
        _quiet_transformers()
        scorer, records = corpus.start_run(
            model, records, options, ranks, progress, save=save, resumable=output is not None
        )
        if not ranks.is_leader:
            return ranks.serve(scorer.score)
        if save is not None or not files:  # A reference has only the fields that it was saved with.
            records = checked_fields(records, keep)
        result = corpus.score_corpus(
            scorer,
            records,
            ranks,
            progress,
            keeps_documents=options.needs_spans or (as_json and output is None),
            output=None if output is None else Output(output, scorer, field, keep),
            on_skip=lambda skipped: print_note(f"skipped: {skipped.reason}"),
        )

    for note in lm_report.notes(result):
        print_note(note)
    if as_json:
        lm_report.print_as_json(result, by, unit, lists_documents=output is None)
    else:
        lm_report.print_report(result, by, unit)
    if html is not None:
        title = _title(files or [model])
        with html.open("w", encoding="utf-8", errors="backslashreplace", newline="") as page:
            page.writelines(lm_page.render(result, title, by or SpanChoice.TOKEN, unit))
    if plot is not None:
        lm_plot.draw(result, unit, plot)


def _check_inputs(model: str, files: list[str], reading_option: str | None) -> None:
    """Refuse arguments in the wrong order, and files that a saved reference would ignore."""
    if os.path.isfile(model) and not model_suffix(model):
        raise ValueError(
            f"{model} is a file, and neither .gguf nor .onnx; give the model first, then the text"
        )
    if is_reference(model) and (files or reading_option):
        raise ValueError(
            f"{model} is a saved reference, which scores only its own documents; "
            "give no file, --format, --field or --sheet, and name other models with --against"
        )
    if not files and not is_reference(model):
        raise ValueError(
            f"name a file to score after {model}. Only a saved reference, which is a folder with "
            f"{MANIFEST}, needs none"
        )


def _check_keep(keep: list[str], *, has_destination: bool) -> None:
    if keep and not has_destination:
        raise ValueError("--keep copies fields to --output or --save, and neither is given")
    for name in keep:
        if name in OWN_KEYS:
            raise ValueError(f"--keep {name}: the output has a field of its own by that name")


def _check_destinations(destinations: dict[str, Path | None], files: list[str]) -> None:
    """Refuse now what would otherwise fail, or lose the text, after a long run."""
    taken = {Path(file).resolve() for file in files if file != "-"}
    for option, path in destinations.items():
        if path is None:
            continue
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"{option} {path} must be a file in a folder that exists")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"{option} {path} cannot be written: permission denied")
        is_linked = path.exists() and any(each.exists() and path.samefile(each) for each in taken)
        if is_linked or path.resolve() in taken:
            raise ValueError(f"{option} {path} would overwrite the text, or another result")
        taken.add(path.resolve())
    # A folder's files leave out the run's results, so a text must not pass for an earlier page.
    page = destinations["--html"]
    is_in_folder = page and page.exists() and not taken.isdisjoint(page.resolve().parents)
    if page and is_in_folder and not lm_page.is_page(page):
        raise ValueError(f"--html {page} would overwrite one of the texts in its folder")
    output = destinations["--output"]
    if output is not None and output.suffix.lower() not in (".jsonl", ".ndjson"):
        raise ValueError(f"--output {output} is written as JSON Lines, so end its name in .jsonl")


def _title(files: list[str]) -> str:
    first = "standard input" if files[0] == "-" else Path(files[0]).name
    return first + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")


def _quiet_transformers() -> None:
    """Silence Transformers. Its serious warnings are errors here, and its bars fill logs."""
    with needs_extra("hf"):
        from transformers.utils import logging
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    if not sys.stderr.isatty():
        logging.disable_progress_bar()  # type: ignore[no-untyped-call]
