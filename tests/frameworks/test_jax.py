"""What only JAX has: `vmap`, 32-bit labels, meshes, and compiled memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import crossent
import reference
from backends.on_jax import Jax
from compare import assert_relative, assert_rowwise

RNG = np.random.default_rng(0)
HIDDEN = RNG.standard_normal((4, 25, 8), np.float32)
WEIGHT = RNG.standard_normal((602, 8), np.float32)
LOGITS = HIDDEN @ WEIGHT.T
LABELS = np.where(RNG.random((4, 25)) < 0.2, -100, RNG.integers(602, size=(4, 25)))
CLASS_WEIGHTS = RNG.uniform(0.5, 2, 602).astype(np.float32)
WORKSPACE = 200_000


@pytest.fixture(autouse=True)
def _compile_quickly():
    with Jax().context():
        yield


def linear_loss(hidden, weight, labels, **options):
    return crossent.linear_cross_entropy(hidden, weight, labels, workspace=WORKSPACE, **options)


def expected_linear(hidden=HIDDEN, weight=WEIGHT, labels=LABELS, **options):
    textbook = reference.of_linear(reference.softmax_cross_entropy)
    (loss,), gradients = reference.evaluate(textbook, [hidden, weight], 0.0, labels, **options)
    return loss.sum(), gradients


def check(found, expected):
    assert_relative(np.asarray(found[0]), expected[0])
    for actual, gradient in zip(found[1], expected[1], strict=True):
        assert_rowwise(np.asarray(actual), gradient, axis=None)


@pytest.mark.parametrize(
    "loss", [linear_loss, lambda h, w, labels: crossent.softmax_cross_entropy(h @ w.T, labels)]
)
def test_vmap_gives_each_examples_gradients(loss):
    each = jax.vmap(jax.value_and_grad(loss, (0, 1)), (0, None, 0))
    found = jax.jit(each)(HIDDEN, WEIGHT, LABELS)
    for index in range(4):
        expected = expected_linear(HIDDEN[index], WEIGHT, LABELS[index])
        check(jax.tree.map(lambda array, i=index: np.asarray(array)[i], found), expected)


def test_a_gradient_without_jit():
    found = jax.value_and_grad(linear_loss, (0, 1))(jnp.asarray(HIDDEN), WEIGHT, LABELS)
    check(found, expected_linear())


def test_float32_stays_float32_where_64_bit_types_are_on():
    with jax.enable_x64(True):
        found = jax.jit(jax.value_and_grad(linear_loss, (0, 1)))(HIDDEN, WEIGHT, LABELS)
    assert {array.dtype for array in jax.tree.leaves(found)} == {np.dtype("float32")}
    check(found, expected_linear())


@pytest.mark.parametrize(
    "labels",
    [np.array([2**32 + 1, 0]), np.array([1 - 2**32, 0]), np.array([2**32 - 100, 0], np.uint32)],
)
def test_labels_beyond_32_bits_do_not_wrap(labels):
    logits = jnp.zeros((2, 2))
    with pytest.raises(ValueError, match=f"{labels[0]} at position 0"):
        crossent.softmax_cross_entropy(logits, labels)
    traced = jax.jit(lambda x: crossent.softmax_cross_entropy(x, labels, reduction="none"))
    assert_relative(np.asarray(traced(logits)), [np.nan, np.log(2)])


def test_counts_beyond_32_bits_do_not_wrap():
    found = crossent.cross_entropy(jnp.array([1, 0]), [2**32 + 1, 3 * 2**32], normalize=True)
    assert_relative(np.asarray(found), np.log(4))


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_bfloat16_gradients_are_summed_in_float32(reduction):
    """Each of 500 chunks adds the same term, which a bfloat16 sum would stop noticing."""
    hidden, weight = jnp.ones((2000, 1), jnp.bfloat16), jnp.zeros((2, 1), jnp.bfloat16)

    def loss(weight):
        options = {"reduction": reduction, "workspace": 150}
        return crossent.linear_cross_entropy(hidden, weight, np.zeros(2000, int), **options).sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(weight), [[-1000], [1000]])


def test_float32_products_ask_for_full_precision():
    text = jax.jit(jax.grad(linear_loss, (0, 1))).lower(HIDDEN, WEIGHT, LABELS).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) == 3
    assert all("HIGHEST, HIGHEST" in line for line in products)


@pytest.mark.parametrize(
    "options", [{}, {"reduction": "none", "label_smoothing": 0.1, "softcap": 30.0}]
)
def test_temporary_memory_stays_within_the_workspace(options):
    def loss(*layer):
        return crossent.linear_cross_entropy(*layer, workspace=8 << 20, **options).sum()

    shapes = [((2048, 4), "float32"), ((20_000, 4), "float32"), ((2048,), "int32")]
    traced = jax.jit(jax.grad(loss, (0, 1))).lower(*[jax.ShapeDtypeStruct(*s) for s in shapes])
    assert traced.compile().memory_analysis().temp_size_in_bytes <= 8 << 20


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((2, 2), ("data", "model"), (request.param,) * 2)


def place(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def assert_placed_like(arrays, likes):
    for array, like in zip(arrays, likes, strict=True):
        assert array.sharding.is_equivalent_to(like.sharding, like.ndim)


def test_sharded_logits_stay_sharded(mesh):
    logits, labels = place(mesh, LOGITS, "data", None, "model"), place(mesh, LABELS, "data")
    options = {"shift": True, "class_weights": CLASS_WEIGHTS}
    (loss,), gradients = reference.evaluate(
        reference.softmax_cross_entropy, [LOGITS], LABELS, **options
    )
    step = jax.value_and_grad(lambda *a: crossent.softmax_cross_entropy(*a, **options), (0,))
    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(logits, labels).compile()
        found = compiled(logits, labels)
    check(found, (loss, gradients))
    assert_placed_like(found[1], [logits])
    assert "all-gather" not in compiled.as_text()

    found = crossent.softmax_cross_entropy_and_grad(logits, labels, **options)
    check((found[0], found[1:]), (loss, gradients))
    assert_placed_like([found[1], crossent.softmax_entropy(logits)], [logits, labels])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_sharded_layers_stay_sharded(mesh, reduction):
    layer = place(mesh, HIDDEN, "data"), place(mesh, WEIGHT, "model")
    labels = place(mesh, LABELS, "data")
    step = jax.value_and_grad(lambda *a: linear_loss(*a, reduction=reduction).sum(), (0, 1))
    with jax.set_mesh(mesh):
        compiled = jax.jit(step).lower(*layer, labels).compile()
        found = compiled(*layer, labels)
    check(found, expected_linear(reduction=reduction))
    assert_placed_like(found[1], layer)
    # A device holds half of the classes, for half of a chunk's 20 rows.
    text = compiled.as_text()
    assert "all-gather" not in text
    assert "f32[10,301]" in text


def test_inside_shard_map():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(P("data"), P(), P("data")), out_specs=P())
    def loss(*layer):
        return jax.lax.psum(linear_loss(*layer, reduction="sum"), "data")

    found = jax.jit(jax.value_and_grad(loss, (0, 1)))(HIDDEN, WEIGHT, LABELS)
    check(found, expected_linear(reduction="sum"))
