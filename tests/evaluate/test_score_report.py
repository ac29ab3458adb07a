"""The figures of the report, against scikit-learn and SciPy."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import accuracy_score, brier_score_loss, log_loss

from crossent.evaluate import score


def model(rows, classes, seed=0):
    """Logits that are twice too confident, and labels."""
    random = np.random.default_rng(seed)
    logits = random.standard_normal((rows, classes))
    return 2 * logits, (logits + random.gumbel(size=logits.shape)).argmax(axis=1)


def losses(logits, labels):
    return -special.log_softmax(logits, axis=1)[np.arange(len(labels)), labels]


def interval(values):
    return pytest.approx(stats.norm.interval(0.95, values.mean(), stats.sem(values)))


def best_temperature(loss):
    return optimize.minimize_scalar(loss, bounds=(0.1, 10), options={"xatol": 1e-8})


@pytest.mark.parametrize("as_logits", [False, True])
@pytest.mark.parametrize(("rows", "classes"), [(50, 2), (60_000, 7), (900, 300)])
def test_every_figure(tmp_path, as_logits, rows, classes):
    logits, labels = model(rows, classes)
    labels[-classes:] = np.arange(classes)  # a logit's class must occur, however late
    frame = pd.DataFrame(logits if as_logits else special.softmax(logits, axis=1))
    frame = frame.add_prefix("score_").iloc[:, ::-1].copy()
    frame.assign(y=labels, fold=np.arange(rows) % 11).to_parquet(tmp_path / "p.parquet")
    result = score(tmp_path / "p.parquet", logits=as_logits, by="fold", base=2)

    bits = losses(logits, labels) / math.log(2)
    assert result.cross_entropy == pytest.approx(bits.mean(), rel=1e-12)
    assert result.interval == interval(bits)
    assert result.accuracy == (logits.argmax(axis=1) == labels).mean()
    assert result.baseline == pytest.approx(stats.entropy(np.bincount(labels), base=2))
    assert [row.row - 1 for row in result.worst] == np.argsort(-bits)[:5].tolist()
    assert result.worst[0].probability == pytest.approx(2 ** -bits.max())
    assert len(result.classes) == classes
    for part in result.classes:
        own = bits[labels == int(part.name)]
        assert part.rows == len(own)
        assert part.cross_entropy == pytest.approx(own.mean())
    assert [group.name for group in result.groups] == list(map(str, range(11)))
    assert result.groups[3].cross_entropy == pytest.approx(bits[3::11].mean())
    best = best_temperature(lambda t: losses(logits / t, labels).mean())
    assert result.temperature.value == pytest.approx(best.x, rel=1e-5)
    assert result.temperature.cross_entropy == pytest.approx(best.fun / math.log(2))
    assert result.temperature.fitted_rows == rows


def test_temperature_of_a_long_file_is_fitted_on_a_fair_sample():
    logits, labels = model(500_000, 16)
    order = np.argsort(losses(logits, labels))  # the first rows are no guide
    best = score(logits[order], labels=labels[order], logits=True).temperature
    assert best.fitted_rows == 2**17
    assert best.value == pytest.approx(2, rel=0.02)
    assert best.cross_entropy == pytest.approx(losses(logits / 2, labels).mean(), rel=0.005)


@pytest.mark.parametrize("labels", [[0, 1], [1, 0]])
def test_no_best_temperature_when_always_right_or_always_wrong(labels):
    assert score([[0.9, 0.1], [0.2, 0.8]], labels=labels).temperature is None


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_probability_zero(dtype):
    p, labels = np.array([[0.5, 0.5], [1, 0], [0, 1], [0, 1]], dtype), [0, 1, 1, 0]
    result = score(p, labels=labels)
    assert (result.cross_entropy, result.interval, result.temperature) == (math.inf, None, None)
    assert (result.zero_probability.count, result.zero_probability.rows) == (2, [2, 4])
    assert result.zero_probability.clipped_cross_entropy == pytest.approx(log_loss(labels, p))


def test_fractional_labels():
    random = np.random.default_rng(0)
    z = random.standard_normal(200)
    y = special.expit(z / 3 + random.standard_normal(200)).round(1)
    result = score({"p": special.expit(z), "y": y})

    def each(temperature):
        return np.logaddexp(0, z / temperature) - y * z / temperature

    assert result.cross_entropy == pytest.approx(each(1).mean())
    assert result.interval == interval(each(1))
    assert result.baseline == pytest.approx(stats.entropy([y.mean(), 1 - y.mean()]))
    assert result.accuracy == pytest.approx(np.where(z > 0, y, 1 - y).mean())
    best = best_temperature(lambda t: each(t).mean())
    assert result.temperature.value == pytest.approx(best.x, rel=1e-5)


@pytest.mark.parametrize("classes", [2, 5])
def test_calibration(classes):
    logits, labels = model(3000, classes)
    p = special.softmax(logits, axis=1)
    event = (labels, p[:, 1]) if classes == 2 else (labels == p.argmax(axis=1), p.max(axis=1))
    observed, predicted = calibration_curve(*event, n_bins=10)
    result = score(p, labels=labels, calibration=True)
    bins, sizes = result.calibration.bins, np.histogram(event[1], 10, (0, 1))[0]
    error = np.average(abs(observed - predicted), weights=sizes[sizes > 0])
    assert result.calibration_error == pytest.approx(error)
    assert result.brier == pytest.approx(brier_score_loss(labels, p))
    assert [item.observed for item in bins] == pytest.approx(observed)
    assert [item.predicted for item in bins] == pytest.approx(predicted)


@pytest.mark.parametrize("separate_labels", [False, True])
def test_paired_comparison_of_shuffled_files(separate_labels):
    logits, labels = model(500, 3)
    ids, random = np.arange(500), np.random.default_rng(1)
    a, b = random.permutation(500), random.permutation(500)
    first = {"id": ids[a], "logits": logits[a]} | ({} if separate_labels else {"y": labels[a]})
    result = score(
        first,
        labels={"id": ids, "y": labels} if separate_labels else None,
        against={"id": ids[b], "logits": logits[b] / 2},
        logits=True,
    )
    differences = losses(logits, labels) - losses(logits / 2, labels)
    assert result.against.difference == pytest.approx(differences.mean())
    assert result.against.interval == interval(differences)
    assert result.against.rows_better == (differences < 0).sum()


def test_many_groups():
    logits, labels = model(20_000, 2)
    users = np.random.default_rng(0).integers(0, 5000, len(labels))
    result = score(
        {"logits": logits, "y": labels, "user": users.astype(str)}, logits=True, by="user"
    )
    expected = pd.Series(losses(logits, labels)).groupby(users).mean()
    assert [group.cross_entropy for group in result.groups] == pytest.approx(expected.tolist())


def test_tie_goes_to_the_first_class():
    result = score({"a": [0.2, 0.4], "b": [0.4, 0.4], "c": [0.4, 0.2], "y": ["c", "a"]})
    assert [row.predicted for row in result.worst] == ["b", "a"]


@pytest.mark.parametrize("classes", [2, 4])
def test_weights(classes):
    logits, labels = model(300, classes)
    p, weights = special.softmax(logits, axis=1), np.random.default_rng(1).integers(0, 4, 300)
    result = score({"probs": p, "y": labels, "w": weights}, weight="w")
    assert result.cross_entropy == pytest.approx(log_loss(labels, p, sample_weight=weights))
    assert result.brier == pytest.approx(brier_score_loss(labels, p, sample_weight=weights))
    assert result.accuracy == pytest.approx(
        accuracy_score(labels, p.argmax(axis=1), sample_weight=weights)
    )
    assert result.ignored_rows == (weights == 0).sum()
    repeated = score(p.repeat(weights, axis=0), labels=labels.repeat(weights))
    assert result.baseline == pytest.approx(repeated.baseline)
    assert result.calibration_error == pytest.approx(repeated.calibration_error)
    assert result.temperature.value == pytest.approx(repeated.temperature.value)
    equal = score({"probs": p, "y": labels, "w": np.full(300, 2.5)}, weight="w")
    assert equal.interval == interval(losses(logits, labels))


def test_arrays_of_weights_and_groups_and_losses():
    logits, labels = model(70_000, 3)  # several blocks
    weights, folds = np.random.default_rng(1).random(70_000), np.arange(70_000) % 2
    expected = losses(logits, labels) / math.log(2)
    labels[[1, -1]], expected[[1, -1]] = -100, math.nan
    options = {"labels": labels, "logits": True, "ignore": -100, "base": 2}
    result = score(logits, weight=weights, by=folds, losses=True, **options)
    np.testing.assert_allclose(result.losses, expected, rtol=1e-9)
    mean = np.average(expected[::2], weights=weights[::2])
    assert result.groups[0].cross_entropy == pytest.approx(mean)
    with pytest.raises(ValueError, match=r"70,000 rows, but .* has 69,999"):
        score(logits, weight=weights[1:], **options)


def test_series_of_weights_in_another_order():
    frame = pd.DataFrame({"y": [0, 1], "p": [0.2, 0.7]})
    with pytest.raises(ValueError, match="align"):
        score(frame, weight=pd.Series([1, 3], index=[1, 0]))


@pytest.mark.parametrize("as_logs", [False, True])
def test_probability_of_the_true_class(as_logs):
    logits, labels = model(3000, 40)
    expected = losses(logits, labels)
    own = -expected if as_logs else np.exp(-expected)
    result = score({"y": labels, "own": own}, kind="true-class", logits=as_logs)
    assert (result.cross_entropy, result.interval) == (
        pytest.approx(expected.mean()),
        interval(expected),
    )
    assert result.baseline == pytest.approx(stats.entropy(np.bincount(labels)))
    by_class = {int(part.name): part.cross_entropy for part in result.classes}
    assert by_class == pytest.approx(pd.Series(expected).groupby(labels).mean().to_dict())
    assert (result.accuracy, result.brier, result.temperature) == (None, None, None)


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf])
def test_bad_weight(weight):
    with pytest.raises(ValueError, match="row 2: the weight"):
        score({"p": [0.2, 0.7], "y": [0, 1], "w": [1, weight]}, weight="w")


def test_soft_labels_over_several_classes():
    logits, shares = model(50, 3)[0], np.random.default_rng(1).dirichlet(np.ones(3), 50)
    expected = -(shares * special.log_softmax(logits, axis=1)).sum(axis=1).mean()
    assert score(logits, labels=shares, logits=True).cross_entropy == pytest.approx(expected)


def test_second_model_in_the_same_file_by_group():
    logits, labels = model(400, 2)
    z, fold = logits[:, 1] - logits[:, 0], np.arange(400) % 4
    columns = {"y": labels, "new": special.expit(z), "old": special.expit(z / 2), "fold": fold}
    other = score(columns, prob="new", against="old", by="fold").against
    differences = losses(logits, labels) - losses(logits / 2, labels)
    assert other.cross_entropy == pytest.approx(log_loss(labels, columns["old"]))
    assert other.brier == pytest.approx(brier_score_loss(labels, columns["old"]))
    assert [g.difference for g in other.groups] == pytest.approx(
        [differences[fold == k].mean() for k in range(4)]
    )
    assert other.groups[2].interval == interval(differences[fold == 2])


@pytest.mark.parametrize(
    ("option", "rows"), [("subset", [5, 2, 7, 0]), ("repeats", [*range(8), *range(7, -1, -1)])]
)
def test_some_labels_or_repeated_ones(option, rows):
    logits, labels = model(len(rows), 3)[0], np.arange(8) % 3
    predictions = {"id": np.add(rows, 100), "logits": logits}
    options = {"labels": {"case": np.arange(100, 108), "y": labels}, "on": "id=case"}
    with pytest.raises(ValueError, match=f"{option}=True"):
        score(predictions, logits=True, **options)
    result = score(predictions, logits=True, **options, **{option: True})
    assert result.cross_entropy == pytest.approx(losses(logits, labels[rows]).mean())


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_file_of_losses(tmp_path, suffix):
    logits, labels = model(70_000, 3)  # several blocks
    labels[1], path = -100, tmp_path / f"losses.{suffix}"
    columns = {"id": np.arange(70_000) * 2, "logits": logits, "old": logits / 2, "y": labels}
    score(columns, logits=True, ignore=-100, against="old", losses=path, base=2)
    written, kept = getattr(pd, f"read_{suffix}")(path), np.flatnonzero(labels >= 0)
    assert written["row"].tolist() == (kept + 1).tolist()
    assert written["id"].tolist() == (kept * 2).tolist()
    for name, z in ("loss", logits), ("against_loss", logits / 2):
        bits = losses(z[kept], labels[kept]) / math.log(2)
        np.testing.assert_allclose(written[name], bits, rtol=1e-9)
