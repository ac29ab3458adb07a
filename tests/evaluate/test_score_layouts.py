"""Whatever the layout, `score` gives the right number, or a question that leads to it."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.metrics import log_loss

from crossent.evaluate import score
from crossent.evaluate.questions import QuestionError

TWO_CLASSES = [["0", "1"], ["no", "yes"], ["False", "True"], ["-1", "1"], ["NEGATIVE", "POSITIVE"]]
CLASSES = [["cat", "bobcat", "dog", "ant"], ["0", "1", "2", "3"], ["1", "2", "3", "10"]]
COLUMN_NAMES = ["{}", "p_{}", ".pred_{}", "P({})", "{}_score", "posterior.{}", "Class {}"]
TRUTH_NAMES = ["label", "y_true", "target", "Species", "is_sick", "obs", "class", "gold"]
PREDICTED_NAMES = ["pred", "y_pred", "class", "Label", "prediction_label", "answer"]
ID_NAMES = ["id", "ImageId", "filename", "sample", "guid", "index", "row_id"]
ID_SPELLINGS = ["{}", "{}.0", "{:05}", "img_{}", "IMG-{}.jpg", "val/img_{:04}.png"]
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t"),
    "jsonl": lambda frame, path: frame.to_json(
        path, orient="records", lines=True, double_precision=15
    ),
    "json": lambda frame, path: frame.to_json(path, double_precision=15),
    "parquet": pd.DataFrame.to_parquet,
    "feather": pd.DataFrame.to_feather,
}


@dataclass
class Layout:
    path: object
    options: dict
    truth: dict
    """What the file's author would answer."""
    loss: float


def generate(seed, folder):
    random = np.random.default_rng(seed)

    def pick(items):
        return items[random.integers(len(items))]

    def write(columns, name):
        names, suffix = random.permutation(list(columns)), pick(list(WRITERS))
        WRITERS[suffix](
            pd.DataFrame({str(n): columns[n] for n in names}), folder / f"{name}.{suffix}"
        )
        return folder / f"{name}.{suffix}"

    width, rows = pick([2, 2, 3, 4]), pick([8, 8, 30, 30, 30, 1100])
    classes = np.array(pick(CLASSES + TWO_CLASSES * (width == 2))[:width])
    y = random.permutation(np.arange(rows) % width)
    favourite = y.copy()
    wrong = random.permutation(rows)[: rows // 5]
    favourite[wrong] = (y[wrong] + 1) % width
    logits = random.uniform(-0.4, 0.4, (rows, width)) + 2 * np.eye(width)[favourite]
    p = special.softmax(logits, axis=1)

    kind = pick(["probability", "probability", "percent", "logit", "log-probability"])
    values = {"percent": 100 * p, "logit": logits, "log-probability": np.log(p)}.get(kind, p)
    shape = pick(["columns", "columns", "list"] + ["one", "one", "top"] * (width == 2))
    if seed % 4 == 3:
        shape = pick(["long", "long", "true class"])
        if shape == "true class":
            kind, values = "probability", p
    if kind == "logit" and shape in ("one", "top"):
        values = special.logit(p)
    truth = {"kind": kind, "label": pick(TRUTH_NAMES)}
    if shape == "columns":
        pattern = pick(COLUMN_NAMES)
        columns = {pattern.format(name): values[:, i] for i, name in enumerate(classes)}
        truth["classes"] = classes.tolist()
    elif shape == "list":
        columns = {pick(["probs", "scores", "output"]): values.tolist()}
        truth["classes"] = classes.tolist()
    elif shape == "one":
        positive = pick([0, 1])
        names = [f"p_{classes[positive]}", f"P(y={classes[positive]})"]
        if classes.tolist() in TWO_CLASSES:
            names += ["prob", "score"] if positive else ["prob_neg", "p_not_sick", "p_healthy"]
        columns = {pick(names): values[:, positive]}
        truth["positive"] = classes[positive]
    elif shape == "long":
        # Sorted by id, or by class as `melt` leaves them.
        row, of = (
            np.divmod(np.arange(p.size), width)
            if pick([0, 1])
            else np.divmod(np.arange(p.size), rows)[::-1]
        )
        columns = {
            pick(["id", "doc_id", "image"]): 3 * row + 10,
            pick(["option", "variable", "name"]): list(
                map(pick(["{}", "p_{}"]).format, classes[of])
            ),
            pick(["prob", "value", "score"]): values[row, of],
        }
        truth |= dict(zip(["on", "class_column"], columns, strict=False))
        columns[truth["label"]] = classes[y[row]] if pick([0, 1]) else (of == y[row]) * 1
        options = {"logits": True} if "log" in kind else {"kind": kind}
        return Layout(write(columns, "p"), options, truth, log_loss(y, p))
    elif shape == "true class":
        columns = {pick(["p_true", "gold_prob", "p_correct", "label_prob"]): p[np.arange(rows), y]}
    else:
        columns = {pick(["confidence", "score", "probability"]): values.max(axis=1)}
    truth["prob"] = list(columns)

    if shape == "top" or random.random() < 0.5:
        name = pick([name for name in PREDICTED_NAMES if name.lower() != truth["label"]])
        columns[name] = classes[favourite]
        truth |= {"predicted": name} if shape == "top" else {}
    extras = {
        "fold": np.arange(rows) % 3,
        "age": random.uniform(18, 90, rows).round(1),
        "text": [f'a "note", {i}' for i in range(rows)],
    }
    columns |= {name: cells for name, cells in extras.items() if random.random() < 0.3}

    options = {"logits": True} if "log" in kind and random.random() < 0.8 else {}
    if random.random() < 0.6:
        columns[truth["label"]] = classes[y]
    else:
        ids, order = random.permutation(3 * rows)[:rows] + pick([0, 100]), random.permutation(rows)
        ours, theirs = pick(ID_NAMES), pick(ID_NAMES)
        columns[ours] = list(map(pick(ID_SPELLINGS).format, ids))
        labels = {theirs: list(map(pick(ID_SPELLINGS).format, ids[order]))}
        options["labels"] = write(labels | {truth["label"]: classes[y[order]]}, "y")
        truth["on"] = ours if ours == theirs else f"{ours}={theirs}"
    return Layout(write(columns, "p"), options, truth, log_loss(y, p))


def outcomes(layout, options, depth=0):
    """The loss, or the losses to which the questions' choices lead."""
    try:
        return [score(layout.path, **options).cross_entropy]
    except QuestionError as question:
        choices = question.choices if depth < 4 else []
    except ValueError:
        return []
    found = []
    for _, offered in choices:
        filled = {k: layout.truth.get(k, ...) if v is ... else v for k, v in offered.items()}
        if ... not in filled.values() and options | filled != options:
            found += outcomes(layout, options | filled, depth + 1)
        if any(math.isclose(loss, layout.loss, rel_tol=1e-9) for loss in found):
            break
    return found


@pytest.mark.parametrize("seed", range(160))
def test_right_number_or_a_question(tmp_path, seed):
    layout = generate(seed, tmp_path)
    # A number that comes without a question is the only outcome.
    assert pytest.approx(layout.loss, rel=1e-9) in outcomes(layout, layout.options)
