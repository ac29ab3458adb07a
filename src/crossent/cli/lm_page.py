"""The page that `crossent lm --html` writes, with the text shaded by surprisal or divergence.

It has no script and fetches nothing. Each way to shade the text is a layer: layer 0 is the
surprisal, and each other is a candidate's divergence. Radio buttons choose one through CSS alone.
"""

import html
import math
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from crossent.cli.lm_comparison import ReportTable, candidate_name, comparison_tables, in_unit
from crossent.cli.lm_report import facts
from crossent.cli.options import Unit
from crossent.cli.render import number, printable
from crossent.evaluate.language_model.report import TextScore
from crossent.evaluate.language_model.surprisal import ScoredDocument, ScoredQuestion, TextSpan

# The scales are fixed, so that two pages can be compared. A divergence doubles with each shade.
_SHADES, _BITS_A_SHADE, _FAINTEST_DIVERGENCE = 11, 2, 2.0**-9
# A browser lays out only the blocks in view, which keeps a book's page quick.
_SPANS_A_BLOCK = 500
# Controls would be dropped or shown as nothing, and direction overrides would reorder the text.
_HIDDEN = re.compile("\r(?!\n|$)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_START = (
    '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
    '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
)
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 56rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1rem; margin-top: 1.5rem }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 1.5rem; font-size: .9rem }
dt { opacity: .7 } dd { margin: 0 }
.key span { display: inline-block; min-width: 2.2rem; padding: 0 .2rem; text-align: center }
.text { white-space: pre-wrap; font: 1.05rem/1.7 Georgia, serif; unicode-bidi: plaintext;
  content-visibility: auto; contain-intrinsic-size: auto 30rem; padding: 0 2px }
.text span:hover { outline: 1px solid }
.break::before { content: "↵"; opacity: .5 }
.context { opacity: .55; text-decoration: underline dotted }
.prompt { background: rgb(90 130 190 / .18); font: .9rem/1.9 system-ui, sans-serif }
h3 { font-size: .85rem; font-weight: normal; opacity: .7; margin: .6rem 0 0 }
table { border-collapse: collapse; font-size: .85rem; font-variant-numeric: tabular-nums }
th, td { padding: .1rem .9rem .1rem 0; text-align: right; white-space: pre }
.left { text-align: left } .wide { overflow-x: auto }
label { margin: 0 1rem 0 .3rem } input ~ .key { display: none }
"""

Spans = tuple[TextSpan, ...]
"""A piece of text with its surprisal, and then with each candidate's divergence."""


def is_page(path: Path) -> bool:
    """Whether a file is a page that an earlier run wrote."""
    with path.open("rb") as file:
        return file.read(len(_START)) == _START.encode()


def render(result: TextScore, title: str, by: str, unit: Unit) -> Iterator[str]:
    """Yield the page in pieces, so that a long text need not be held twice."""
    heading, candidates = _label(f"{result.model} on {title}"), len(result.comparisons)
    yield (
        f"{_START}<title>{heading}</title>\n<style>{_STYLE}{_shading(candidates)}</style>\n"
        f"<h1>{heading}</h1>\n"
    )
    yield _definitions(facts(result, unit))
    yield from map(_table, comparison_tables(result, unit))
    if candidates:
        yield _layer_buttons(result)
    for layer in range(candidates + 1):
        yield _legend(layer, "character" if by == "char" else by, unit)
    for index, document in enumerate(result.by_document, start=1):
        if result.documents > 1:
            yield f"<h2>Document {index}: {_total(document, unit)}</h2>\n"
        if isinstance(document, ScoredQuestion):
            yield from _question(document, by, unit)
        else:
            yield from _text(_spans(document, document.comparisons, by), document.prompted, unit)
    yield "</html>\n"


def _shading(candidates: int) -> str:
    """Return the CSS that colours each layer's shades, while that layer's button is checked."""
    rules = []
    for layer in range(candidates + 1):
        chosen = f"#layer{layer}:checked ~ " if candidates else ""
        colour = "190 40 150" if layer else "240 100 20"
        rules.append(f"{chosen}#key{layer} {{ display: block }}\n")
        rules += [
            f"{chosen}* .s{layer}-{shade} "
            f"{{ background: rgb({colour} / {0.8 * shade / (_SHADES - 1):.2f}) }}\n"
            for shade in range(_SHADES)
        ]
    return "".join(rules)


def _layer_buttons(result: TextScore) -> str:
    names = ["surprisal", *(f"KL of {candidate_name(result, c)}" for c in result.comparisons)]
    buttons = (
        f'<input type="radio" name="layer" id="layer{layer}"{" checked" if layer == 1 else ""}>'
        f'<label for="layer{layer}">{_label(name)}</label>\n'
        for layer, name in enumerate(names)
    )
    return "<h2>Shade the text by</h2>\n" + "".join(buttons)


def _table(table: ReportTable) -> str:
    def row(tag: str, cells: list[str]) -> str:
        sides = [' class="left"' if side == "<" else "" for side in table.align.ljust(len(cells))]
        pairs = zip(sides, cells, strict=True)
        return (
            "<tr>" + "".join(f"<{tag}{s}>{_label(cell)}</{tag}>" for s, cell in pairs) + "</tr>\n"
        )

    rows = row("th", table.header) + "".join(row("td", cells) for cells in table.rows)
    return f'<h2>{_label(table.title)}</h2>\n<div class="wide"><table>\n{rows}</table></div>\n'


def _spans(document: ScoredDocument, others: Iterable[ScoredDocument], by: str) -> Iterator[Spans]:
    divergences = [other.divergence_spans(by, whole_characters=True) for other in others]
    return zip(document.spans(by, whole_characters=True), *divergences, strict=True)


def _total(document: ScoredDocument, unit: Unit) -> str:
    return f"{in_unit(document.nats, unit):,.1f} {unit}"


def _question(question: ScoredQuestion, by: str, unit: Unit) -> Iterator[str]:
    """Yield the prompt once, and then each choice under a heading."""
    spans = _spans(question, (), by)
    yield from _text((each for each in spans if each[0].nats is None), True, unit)
    others = [each for each in question.comparisons if isinstance(each, ScoredQuestion)]
    for index, choice in enumerate(question.choices):
        marks = [f"Choice {index}: {_total(choice, unit)}"]
        marks += ["the answer"] if index == question.answer else []
        marks += ["the model's choice"] if index == question.chosen else []
        marks += [f"candidate {n}'s choice" for n, o in enumerate(others, 1) if index == o.chosen]
        yield f"<h3>{', '.join(marks)}</h3>\n"
        spans = _spans(choice, [other.choices[index] for other in others], by)
        yield from _text((each for each in spans if each[0].nats is not None), True, unit)


def _label(text: str) -> str:
    return html.escape(printable(text))


def _definitions(pairs: list[tuple[str, str]]) -> str:
    rows = "".join(f"<dt>{name}</dt><dd>{_label(value)}</dd>\n" for name, value in pairs)
    return f"<dl>\n{rows}</dl>\n"


def _legend(layer: int, noun: str, unit: Unit) -> str:
    def label(shade: int) -> str:
        """Return the value that the shade stands for. The last stands for any larger one too."""
        bits = _FAINTEST_DIVERGENCE * 2 ** (shade - 1) if layer else _BITS_A_SHADE * shade
        value = in_unit(bits * math.log(2), unit) if shade else 0
        text = f"{value:.2g}" if layer else f"{round(value, 1):g}"
        return f"{text}+" if shade == _SHADES - 1 else text

    cells = "".join(
        f'<span class="s{layer}-{shade}">{label(shade)}</span>' for shade in range(_SHADES)
    )
    legend = f"{cells} {unit} a {noun}. Point at one for its figure."
    return f'<p class="key" id="key{layer}">{legend}</p>\n'


def _text(spans: Iterable[Spans], prompted: bool, unit: Unit) -> Iterator[str]:
    yield '<div class="text">'
    count = 0
    for is_prompt, run in groupby(spans, lambda each: prompted and each[0].nats is None):
        if is_prompt:
            prompt = _escaped("".join(each[0].text for each in run))
            yield f'<span class="prompt" title="prompt, not scored">{prompt}</span>'
            continue
        for each in run:
            count += 1
            yield _span(each, unit)
            if count >= _SPANS_A_BLOCK and each[0].text.endswith("\n"):
                count = 0
                yield '</div><div class="text">'
    yield "</div>\n"


def _escaped(text: str) -> str:
    text = _HIDDEN.sub(lambda found: printable(found[0]), text)
    # HTML would read the CR of a line end that is split between two spans as a second line end.
    return html.escape(text).replace("\r", "&#13;")


def _span(spans: Spans, unit: Unit) -> str:
    text, layers = _escaped(spans[0].text), [span.nats for span in spans if span.nats is not None]
    if not layers:
        return f'<span class="context" title="context only">{text}</span>'
    classes = [f"s{layer}-{_shade(layer, nats)}" for layer, nats in enumerate(layers)]
    # A line end has no width of its own to shade.
    classes += ["break"] if spans[0].text.startswith(("\n", "\r\n")) else []
    title = f"{in_unit(layers[0], unit):.2f} {unit}"
    if len(layers) > 1:
        title += "; KL " + ", ".join(number(in_unit(nats, unit)) for nats in layers[1:])
    return f'<span class="{" ".join(classes)}" title="{title}">{text}</span>'


def _shade(layer: int, nats: float) -> int:
    """Return the shade, from 0 up, of a value in a layer."""
    bits = in_unit(nats, Unit.BITS)
    if layer:
        steps = 0 if bits < _FAINTEST_DIVERGENCE else 1 + math.log2(bits / _FAINTEST_DIVERGENCE)
    else:
        steps = bits / _BITS_A_SHADE
    return round(min(_SHADES - 1, steps))
