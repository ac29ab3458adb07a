"""Log-probabilities at chosen classes, the Jensen-Shannon divergence, masks and temperatures."""

import numpy as np
import pytest

import crossent
import reference
from compare import assert_relative, assert_rowwise

ROWS, CLASSES, TILED = (2, 5), 700, {"workspace": 40_000}
CAPPED = {"softcap": 8.0, "temperature": 0.7, "base": 2}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def make_layer(seed=0):
    bias = normal(CLASSES, seed=seed)
    bias[5:9] = -np.inf
    return [normal(*ROWS, 6, seed=seed), normal(CLASSES, 6, seed=seed + 1), bias]


def make_ids():
    """With padding, a repeated id, and a row of padding alone."""
    ids = np.random.default_rng(0).integers(9, CLASSES, size=(*ROWS, 4))
    ids[0, 0, 1], ids[0, 1, 2], ids[1, 4] = -1, ids[0, 1, 0], -1
    return ids


def fused(function):
    return lambda hidden, weight, bias, *a, **k: function(hidden, weight, *a, bias=bias, **k)


def check(backend, ours, textbook, arrays, *args, spoil=None, extra=(), **options):
    """Values, and gradients under random upstream ones. `spoil` is a row that is not looked at."""
    values, _ = reference.evaluate(textbook, arrays, *args, **options)
    upstream = [normal(*value.shape, seed=7) for value in values]
    _, expected = reference.evaluate(textbook, arrays, *args, upstream=upstream, **options)
    arrays, options = [array.copy() for array in arrays], options | dict(extra)
    if spoil:
        arrays[0][spoil] = np.nan
    if backend.has_autograd:
        found, gradients = backend.gradients(ours, arrays, *args, upstream=upstream, **options)
        for actual, gradient in zip(gradients, expected, strict=True):
            assert_rowwise(actual, gradient, axis=None)
    else:
        found = backend.call(ours, *arrays, *args, **options)
    for actual, value in zip(found if isinstance(found, tuple) else [found], values, strict=True):
        assert_relative(actual, value)


@pytest.mark.parametrize("options", [{}, CAPPED])
def test_log_probs_at(backend, options):
    logits = 3 * normal(*ROWS, CLASSES)
    logits[..., :3] = -np.inf
    functions = crossent.log_probs_at, reference.log_probs_at
    check(backend, *functions, [logits], make_ids(), spoil=(1, 4), **options)


def test_log_probs_at_hard_rows(backend):
    tiny, inf = np.exp(-40.0), np.inf
    logits = np.float32([[1e4 + 40, 1e4, -inf]] * 4 + [[0, np.nan, 0]])
    ids = np.array([[0, 0], [1, -1], [0, 1], [2, 2], [0, 2]])
    log_prob, log_rest = backend.call(crossent.log_probs_at, logits, ids)
    assert_relative(log_prob, [[-tiny] * 2, [-40, -inf], [-tiny, -40], [-inf] * 2, [np.nan] * 2])
    assert_relative(log_rest, [-40, -tiny, -inf, 0, np.nan])
    if backend.has_autograd:
        _, (found,) = backend.gradients(
            lambda x, at: crossent.log_probs_at(x, at)[0], [logits[1:3]], ids[1:3] * 0 - [0, 1]
        )
        assert_relative(found, [[tiny, -tiny, 0]] * 2)


@pytest.mark.parametrize("count", [1, 20, 300, 2100])
def test_many_repeats_and_no_padding(backend, count):
    ids = np.random.default_rng(0).integers(400, size=(3, count), dtype=np.int32)
    check(backend, crossent.log_probs_at, reference.log_probs_at, [normal(3, CLASSES)], ids)


def test_repeats_among_millions_of_logits():
    logits = normal(2, 35, 70_000)
    ids = np.random.default_rng(0).integers(3, size=(2, 35, 4)) * 30_000
    chosen = (ids[..., None] == np.arange(70_000)).any(-2)
    masses = np.exp(logits, dtype=np.float64)
    expected = np.log1p(-masses.sum(-1, where=chosen) / masses.sum(-1))
    assert_relative(crossent.log_probs_at(logits, ids).log_rest, expected)


def test_ids_along_another_axis(backend):
    logits, ids = normal(*ROWS, CLASSES), make_ids()
    expected, _ = reference.evaluate(reference.log_probs_at, [logits], ids)
    found = backend.call(crossent.log_probs_at, np.moveaxis(logits, -1, 1).copy(), ids, axis=1)
    for actual, value in zip(found, expected, strict=True):
        assert_relative(actual, value)


def test_gradients_at_a_repeated_certain_id_and_a_masked_one(backend):
    if not backend.has_autograd:
        pytest.skip("no autograd")
    tiny, logits = np.exp(-40.0), np.float32([[40, 0, -np.inf], [0, 0, -np.inf]])
    upstream = [np.float32([[1, 2], [1, 2]]), np.zeros(2, np.float32)]
    _, (found,) = backend.gradients(
        crossent.log_probs_at, [logits], np.array([[0, 0], [2, 2]]), upstream=upstream
    )
    assert_relative(found, [[3 * tiny, -3 * tiny, 0], [-1.5, -1.5, 0]])


@pytest.mark.parametrize("bad", [3, -2])
def test_an_id_out_of_range(backend, bad):
    arguments = np.zeros((2, 3)), np.array([[0, 1], [bad, 1]])
    if backend.raises_on_bad_labels:
        with pytest.raises(ValueError, match=f"id out of range: {bad} in row 1"):
            backend.call(crossent.log_probs_at, *arguments)
    else:
        for result in backend.call(crossent.log_probs_at, *arguments):
            assert np.isnan(result[1]).all()
            assert np.isfinite(result[0]).all()


@pytest.mark.parametrize(("options", "extra"), [({}, {}), (CAPPED, TILED)])
def test_linear_log_probs_at(layered, options, extra):
    functions = fused(crossent.linear_log_probs_at), reference.of_linear(reference.log_probs_at)
    check(layered, *functions, make_layer(), make_ids(), spoil=(1, 4), extra=extra, **options)


@pytest.mark.parametrize(("k", "extra"), [(3, {}), (600, TILED)])
def test_linear_top_k(layered, k, extra):
    layer = make_layer()
    (log_p,), _ = reference.evaluate(
        reference.of_linear(reference.log_softmax), layer, temperature=0.7
    )
    ids, found = layered.call(fused(crossent.linear_top_k), *layer, k, temperature=0.7, **extra)
    assert_relative(found, -np.sort(-log_p)[..., :k], atol=1e-5)
    assert_relative(found, np.take_along_axis(log_p, ids, -1), atol=1e-5)
    assert (np.diff(np.sort(ids)) > 0).all()


@pytest.mark.parametrize("classes", [1024, 1500, 20_003])
def test_the_top_k_wherever_they_lie(layered, classes):
    """The largest logits move along a row, and round its end."""
    logits = normal(classes)
    logits[[0, 1, 2, classes // 2]] = 9, 8, 7, 6
    rows = np.stack([np.roll(logits, r) for r in range(-20, 20)])
    ids, _ = layered.call(crossent.linear_top_k, np.eye(40, dtype=np.float32), rows.T, 4)
    np.testing.assert_array_equal(ids, np.argsort(-rows)[:, :4])


@pytest.mark.parametrize("options", [{}, {"beta": 0.1, "q_softcap": 5.0, "temperature": 2.0}])
def test_jensen_shannon(backend, options):
    p, q = 3 * normal(*ROWS, CLASSES), 3 * normal(*ROWS, CLASSES, seed=1)
    p[..., :20], q[..., 10:30] = -np.inf, -np.inf
    check(
        backend, crossent.softmax_js_divergence, reference.softmax_js_divergence, [p, q], **options
    )


def test_jensen_shannon_of_equal_close_and_disjoint_rows(backend):
    p = np.tile(2 * normal(CLASSES), (3, 1))
    q = p + np.float32([[0], [1e-3], [0]]) * normal(CLASSES, seed=1)
    p[2, :9], q[2, 9:] = -np.inf, -np.inf
    (expected,), _ = reference.evaluate(reference.softmax_js_divergence, [p, q])
    found = backend.call(crossent.softmax_js_divergence, p, q)
    assert_relative(found, [0, expected[1], np.log(2)], 1e-2)


@pytest.mark.parametrize("name", ["kl", "js"])
def test_a_mask_on_logits(backend, name):
    mask = np.arange(10).reshape(ROWS) % 3 != 0

    def textbook(p, q, mask):
        return getattr(reference, f"softmax_{name}_divergence")(p, q) * mask

    ours = getattr(crossent, f"softmax_{name}_divergence")
    check(
        backend,
        ours,
        textbook,
        [normal(*ROWS, 9), normal(*ROWS, 9, seed=1)],
        spoil=(0, 3),
        mask=mask,
    )


@pytest.mark.parametrize(
    ("name", "extra"), [("kl", {}), ("js", {"workspace": 200_000}), ("js", TILED)]
)
def test_divergences_of_layers(layered, name, extra):
    mask = np.arange(10).reshape(ROWS) % 3 != 0

    def textbook(*layers, mask):
        p, q = (hidden @ weight.T + bias for hidden, weight, bias in (layers[:3], layers[3:]))
        return getattr(reference, f"softmax_{name}_divergence")(p, q) * mask

    def ours(*parts, **options):
        function = getattr(crossent, f"linear_{name}_divergence")
        return function(*parts[:2], *parts[3:5], p_bias=parts[2], q_bias=parts[5], **options)

    check(
        layered, ours, textbook, make_layer() + make_layer(2), spoil=(0, 3), extra=extra, mask=mask
    )


def tempered(function):
    return lambda first, temperature, *a, **k: function(first, *a, temperature=temperature, **k)


@pytest.mark.parametrize("shape", [(), ROWS], ids=["one", "each_row"])
@pytest.mark.parametrize("name", ["softmax_cross_entropy", "softmax", "log_probs_at"])
def test_a_temperature_that_is_learned(backend, name, shape):
    logits, ids = 2 * normal(*ROWS, CLASSES), make_ids()
    logits[..., :3] = -np.inf
    arguments, options = {
        "softmax_cross_entropy": ([np.where(ids[..., 0] < 0, -100, ids[..., 0])], {"z_loss": 0.1}),
        "softmax": ([], {"softcap": 9.0}),
        "log_probs_at": ([ids], {}),
    }[name]
    functions = (tempered(getattr(lib, name)) for lib in (crossent, reference))
    check(
        backend,
        *functions,
        [logits, np.asarray(1.5 + np.tanh(normal(*shape)))],
        *arguments,
        **options,
    )


@pytest.mark.parametrize("extra", [{}, TILED])
def test_a_layers_temperatures(layered, extra):
    hidden, *head = make_layer()
    labels, temperatures = make_ids()[..., 3].clip(9), 1.5 + np.tanh(normal(*ROWS))
    ours = tempered(fused(crossent.linear_cross_entropy))
    textbook = tempered(reference.of_linear(reference.softmax_cross_entropy))
    check(layered, ours, textbook, [hidden, temperatures, *head], labels, extra=extra)
    ours = tempered(fused(crossent.linear_log_probs_at))
    textbook = tempered(reference.of_linear(reference.log_probs_at))
    check(layered, ours, textbook, [hidden, temperatures, *head], make_ids(), extra=extra)


@pytest.mark.parametrize("bad", [0, -1, np.inf, np.nan])
@pytest.mark.parametrize(
    "name", ["softmax_entropy", "softmax_cross_entropy", "log_probs_at", "linear_token_stats"]
)
def test_a_temperature_out_of_range(backend, name, bad):
    """It is refused where a label would be, unless its row does not count."""
    if name.startswith("linear") and not backend.has_linear:
        pytest.skip("this framework has no linear functions")
    labels, options = np.array([1, 0, -1]), {"ignore_index": -1}
    arguments, options = {
        "softmax_entropy": ([], {}),
        "softmax_cross_entropy": ([labels], options | {"reduction": "none"}),
        "log_probs_at": ([labels[:, None]], {}),
        "linear_token_stats": ([np.eye(2), labels], options),
    }[name]

    def call(*temperatures):
        function, array = getattr(crossent, name), np.array(temperatures, float)
        found = backend.call(function, np.zeros((3, 2)), *arguments, temperature=array, **options)
        return abs(found[0] if isinstance(found, tuple) else found).ravel()[:2]

    if backend.raises_on_bad_labels:
        with pytest.raises(ValueError, match=f"temperature must be .* got {bad} at position 1"):
            call(1, bad, 1)
        with pytest.raises(ValueError, match="temperature must be"):
            call(bad)
    else:
        assert_relative(call(1, bad, 1), [np.log(2), np.nan])
    if arguments:
        assert_relative(call(1, 2, bad), [np.log(2)] * 2)


def test_padding_changes_no_distillation_loss(backend):
    def loss(ids):
        rows = np.log([[0.7, 0.2, 0.05, 0.05]]), np.zeros((1, 4))
        found = [backend.call(crossent.log_probs_at, row, np.array([ids])) for row in rows]
        sides = [np.column_stack(side) for side in found]
        return backend.call(crossent.softmax_kl_divergence, *sides)

    expected = 0.7 * np.log(0.7 / 0.25) + 0.2 * np.log(0.2 / 0.25) + 0.1 * np.log(0.1 / 0.5)
    for ids in [0, 1], [0, 1, -1, -1]:
        assert_relative(loss(ids), [expected])


@pytest.mark.parametrize("extra", [{}, TILED])
def test_the_loss_and_its_statistics(layered, extra):
    layer, labels = make_layer(), make_ids()[..., 3]
    function, options = fused(crossent.linear_cross_entropy_and_stats), {"ignore_index": -1}
    stats, _ = reference.evaluate(
        reference.of_linear(reference.token_stats), layer, labels, **options
    )
    for actual, expected in zip(
        layered.call(function, *layer, labels, **options, **extra)[1], stats, strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)

    def loss_and_constant(*arguments, **options):
        loss, stats = function(*arguments, **options)
        return loss + stats.entropy.sum()

    def textbook(*arguments, **options):
        return (
            reference.of_linear(reference.softmax_cross_entropy)(*arguments, **options)
            + stats[1].sum()
        )

    check(layered, loss_and_constant, textbook, layer, labels, extra=extra, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: crossent.softmax_js_divergence(x, x, beta=1), "use softmax_kl_divergence"),
        (lambda x: crossent.linear_js_divergence(x, x, x, x, beta=0), "use linear_kl_divergence"),
        (lambda x: crossent.softmax_kl_divergence(x, x[:, :2]), r"pass p_logits\[\.\.\., :2\]"),
        (lambda x: crossent.linear_kl_divergence(x, x[:2], x, x), r"pass q_weight\[:2\]"),
        (lambda x: crossent.softmax_kl_divergence(x, x, mask=x[0]), "mask must hold booleans"),
        (lambda x: crossent.log_probs_at(x, [0, 1, 2]), r"ids has shape \(3,\)"),
        (lambda x: crossent.log_probs_at(x, x), "must be integers"),
        (lambda x: crossent.linear_top_k(x, x, 4), "from 1 to the 3 classes"),
        (lambda x: crossent.softmax(x, temperature=x), r"temperature has shape \(3, 3\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((3, 3)))
