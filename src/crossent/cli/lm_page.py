"""One self-contained page, with the text shaded by surprisal. It has no script."""

import html
import math
import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from crossent.cli.lm_report import comparison_facts, comparison_title, facts, in_unit
from crossent.cli.options import Unit
from crossent.cli.render import printable
from crossent.evaluate.language_model.report import TextScore
from crossent.evaluate.language_model.surprisal import ScoredDocument, ScoredQuestion, Span

# The scale is fixed, so that two pages can be compared.
_SHADES, _BITS_A_SHADE = 11, 2
# A browser lays out only the blocks in view, which keeps a book's page quick.
_SPANS_A_BLOCK = 500
# Controls would be dropped or shown as nothing, and direction overrides would reorder the text.
_HIDDEN = re.compile("\r(?!\n|$)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 56rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1rem; margin-top: 1.5rem }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 1.5rem; font-size: .9rem }
dt { opacity: .7 } dd { margin: 0 }
.key span { display: inline-block; min-width: 2.2rem; text-align: center }
.text { white-space: pre-wrap; font: 1.05rem/1.7 Georgia, serif; unicode-bidi: plaintext;
  content-visibility: auto; contain-intrinsic-size: auto 30rem; padding: 0 2px }
.text span:hover { outline: 1px solid }
.break::before { content: "↵"; opacity: .5 }
.context { opacity: .55; text-decoration: underline dotted }
.prompt { background: rgb(90 130 190 / .18); font: .9rem/1.9 system-ui, sans-serif }
h3 { font-size: .85rem; font-weight: normal; opacity: .7; margin: .6rem 0 0 }
""" + "".join(
    f".s{shade} {{ background: rgb(240 100 20 / {0.8 * shade / (_SHADES - 1):.2f}) }}\n"
    for shade in range(_SHADES)
)


def render(result: TextScore, title: str, by: str, unit: Unit) -> Iterator[str]:
    """The page, in pieces."""
    heading = _label(f"{result.model} on {title}")
    yield (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<title>{heading}</title>\n<style>{_STYLE}</style>\n<h1>{heading}</h1>\n"
    )
    yield _definitions(facts(result, unit))
    if result.against is not None:
        yield f"<h2>{_label(comparison_title(result, result.against))}</h2>\n"
        yield _definitions(comparison_facts(result.against, unit))
    yield _key("character" if by == "char" else by, unit)
    for index, document in enumerate(result.by_document, start=1):
        if result.documents > 1:
            yield f"<h2>Document {index}: {_total(document, unit)}</h2>\n"
        if isinstance(document, ScoredQuestion):
            yield from _question(document, by, unit)
        else:
            yield from _text(document.spans(by, whole_characters=True), document.prompted, unit)
    yield "</html>\n"


def _total(document: ScoredDocument, unit: Unit) -> str:
    return f"{in_unit(document.nats, unit):,.1f} {unit}"


def _question(question: ScoredQuestion, by: str, unit: Unit) -> Iterator[str]:
    """The prompt once, and then each choice."""
    spans = question.spans(by, whole_characters=True)
    yield from _text((span for span in spans if span.nats is None), True, unit)
    for index, choice in enumerate(question.choices):
        marks = [f"Choice {index}: {_total(choice, unit)}"]
        marks += ["the answer"] if index == question.answer else []
        marks += ["the model's choice"] if index == question.chosen else []
        yield f"<h3>{', '.join(marks)}</h3>\n"
        spans = choice.spans(by, whole_characters=True)
        yield from _text((span for span in spans if span.nats is not None), True, unit)


def _label(text: str) -> str:
    return html.escape(printable(text))


def _definitions(pairs: list[tuple[str, str]]) -> str:
    rows = "".join(f"<dt>{name}</dt><dd>{_label(value)}</dd>\n" for name, value in pairs)
    return f"<dl>\n{rows}</dl>\n"


def _key(noun: str, unit: Unit) -> str:
    cells = "".join(
        f'<span class="s{shade}">{round(in_unit(shade * _BITS_A_SHADE * math.log(2), unit), 1):g}'
        f"{'+' if shade == _SHADES - 1 else ''}</span>"
        for shade in range(_SHADES)
    )
    return f'<p class="key">{cells} {unit} a {noun}. Point at one for its figure.</p>\n'


def _text(spans: Iterable[Span], prompted: bool, unit: Unit) -> Iterator[str]:
    yield '<div class="text">'
    count = 0
    for is_prompt, run in groupby(spans, lambda span: prompted and span.nats is None):
        if is_prompt:
            prompt = _escaped("".join(span.text for span in run))
            yield f'<span class="prompt" title="prompt, not scored">{prompt}</span>'
            continue
        for span in run:
            count += 1
            yield _span(span, unit)
            if count >= _SPANS_A_BLOCK and span.text.endswith("\n"):
                count = 0
                yield '</div><div class="text">'
    yield "</div>\n"


def _escaped(text: str) -> str:
    text = _HIDDEN.sub(lambda found: printable(found[0]), text)
    # HTML would read the CR of a line end that is split between two spans as a second line end.
    return html.escape(text).replace("\r", "&#13;")


def _span(span: Span, unit: Unit) -> str:
    text = _escaped(span.text)
    if span.nats is None:
        return f'<span class="context" title="context only">{text}</span>'
    shade = round(min(_SHADES - 1, in_unit(span.nats, Unit.BITS) / _BITS_A_SHADE))
    # A line end has no width of its own to shade.
    kind = " break" if span.text.startswith(("\n", "\r\n")) else ""
    return (
        f'<span class="s{shade}{kind}" title="{in_unit(span.nats, unit):.2f} {unit}">{text}</span>'
    )
