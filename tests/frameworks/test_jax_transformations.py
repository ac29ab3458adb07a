"""Every function under each of JAX's transformations, and where the CPU kernels run."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import crossent
import everything
from backends.on_jax import Jax
from crossent.frameworks.jax import lowering, native

ARRAYS = everything.inputs(2)


@pytest.fixture(autouse=True)
def _compile_quickly():
    with Jax().context():
        yield


def total(logits, labels, p, results=everything.results):
    found = results(logits, labels, p)
    return sum(result.sum() for result in found), found


step = jax.grad(total, has_aux=True)


def kernels_in(function, *arrays):
    return jax.jit(function).lower(*arrays).as_text().count("custom_call @crossent_")


def in_a_scan(logits, labels, p):
    def body(_, x):
        return None, everything.results(x, labels, p)

    return [result[0] for result in jax.lax.scan(body, None, logits[None])[1]]


def in_a_batch(logits, labels, p):
    """Along an inner axis, with the labels shared."""
    batch = jnp.stack([jnp.ones_like(logits), logits], 2)
    found = jax.vmap(everything.results, (2, None, None))(batch, labels, p)
    return [result[1] for result in found]


@pytest.mark.parametrize(
    "results",
    [everything.results, jax.checkpoint(everything.results), in_a_scan, in_a_batch],
    ids=["jit", "checkpoint", "scan", "vmap"],
)
def test_gradients_through(results):
    with jax.numpy_rank_promotion("raise"):
        gradient, found = jax.jit(lambda *arrays: step(*arrays, results))(*ARRAYS)
    everything.check(found, gradient, ARRAYS)


def test_vmap_of_the_gradient():
    other = everything.inputs(3)
    batch = [np.stack([one[:2], two]) for one, two in zip(other, ARRAYS, strict=True)]
    gradient, found = jax.jit(jax.vmap(step))(*batch)
    everything.check([result[1] for result in found], gradient[1], ARRAYS)


def test_vmap_over_class_weights():
    logits, labels = jnp.array([[0.0, 0.0], [0.0, np.log(3)]]), np.array([0, 1])

    def loss(weights):
        return crossent.softmax_cross_entropy(logits, labels, class_weights=weights)

    np.testing.assert_allclose(jax.vmap(loss)(jnp.eye(2)), np.log([2, 4 / 3]), rtol=1e-6)


def test_forward_mode():
    logits, *others = ARRAYS
    direction = np.random.default_rng(0).random(logits.shape, np.float32)
    push = jax.jit(lambda x: jax.jvp(lambda x: total(x, *others)[0], (x,), (direction,))[1])
    expected = (everything.expected(*ARRAYS)[1] * direction).sum()
    assert push(logits) == pytest.approx(expected, rel=1e-4)


def test_the_hessian_of_a_masked_entropy():
    def entropy(logits):
        return crossent.softmax_entropy(logits, base=2) * 5

    found = jax.jacrev(jax.grad(entropy))(jnp.array([1, 2, -np.inf]))
    expected = jax.hessian(lambda x: -5 * jax.nn.softmax(x) @ jnp.log2(jax.nn.softmax(x)))
    np.testing.assert_allclose(found, np.pad(expected(jnp.array([1.0, 2.0])), (0, 1)), atol=1e-6)


def test_an_export_holds_no_kernel_and_takes_any_batch():
    (batch,) = jax.export.symbolic_shape("batch")
    specs = [jax.ShapeDtypeStruct((batch, *array.shape[1:]), array.dtype) for array in ARRAYS]
    with jax.numpy_rank_promotion("raise"):
        exported = jax.export.export(jax.jit(step))(*specs)
    assert "custom_call @crossent" not in exported.mlir_module()
    gradient, found = exported.call(*everything.inputs(5))
    everything.check(found, gradient, everything.inputs(5))


def test_clean_input_passes_the_float_checks():
    clean = everything.inputs(2, mask=-3.0)
    error, (gradient, found) = jax.jit(checkify.checkify(step, checkify.float_checks))(*clean)
    error.throw()
    everything.check(found, gradient, clean)


def test_the_kernels_run_on_a_cpu():
    logits, labels, loss = (
        jnp.zeros((4, 3, 5)),
        jnp.zeros((4, 3), int),
        crossent.softmax_cross_entropy,
    )
    assert kernels_in(loss, logits, labels) == 1
    assert kernels_in(jax.value_and_grad(loss), logits, labels) == 2
    batched = jax.value_and_grad(lambda *arrays: jax.vmap(loss)(*arrays).sum())
    assert "exponential" not in jax.jit(batched).lower(logits, labels).as_text()
    layer = jax.grad(crossent.linear_cross_entropy)
    assert kernels_in(layer, logits, jnp.zeros((7, 5)), labels) == 1


@pytest.mark.parametrize(
    "change",
    [
        ("XLA_FFI_ExecutionStage stage;", "void* more;\n XLA_FFI_ExecutionStage stage;"),
        ("XLA_FFI_DataType dtype;", "int64_t dtype;"),
        ("XLA_FFI_API_MAJOR 0", "XLA_FFI_API_MAJOR 1"),
        "no header",
        "another lowering context",
    ],
)
def test_another_interface_gives_one_warning_and_the_portable_path(change, tmp_path, monkeypatch):
    header, copy = (Path(top, "xla/ffi/api/c_api.h") for top in (jax.ffi.include_dir(), tmp_path))
    if change == "another lowering context":
        monkeypatch.delattr(lowering.mlir, "SPMDAxisContext")
    else:
        monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    if isinstance(change, tuple):
        copy.parent.mkdir(parents=True)
        copy.write_text(header.read_text().replace(*change))
    for module, name in (native, "_change_in_header"), (lowering, "_warn_once"):
        monkeypatch.setattr(module, name, cache(getattr(module, name).__wrapped__))
    jax.clear_caches()
    with pytest.warns(RuntimeWarning, match="using slower operations") as caught:  # noqa: PT031
        assert kernels_in(crossent.softmax, jnp.zeros((4, 3))) == 0
        np.testing.assert_allclose(crossent.logsumexp(jnp.zeros(4), base=2), 2, rtol=1e-6)
    jax.clear_caches()
    assert len(caught) == 1


def test_a_serialised_executable_loads_once_its_function_is_lowered(tmp_path):
    code = f"""import pathlib, pickle, jax, crossent
from jax.experimental.serialize_executable import deserialize_and_load, serialize
file, logits = pathlib.Path({str(tmp_path / "executable")!r}), jax.numpy.zeros((3, 1024))
lowered = jax.jit(lambda x: crossent.softmax_entropy(x, base=2)).lower(logits)
if not file.exists():
    file.write_bytes(pickle.dumps(serialize(lowered.compile())))
print(deserialize_and_load(*pickle.loads(file.read_bytes()))(logits).mean().round(3))"""
    for _ in range(2):
        run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert run.stdout == "10.0\n", run.stderr


def test_an_executable_from_the_persistent_cache_finds_its_kernel(tmp_path):
    code = f"""import jax, crossent
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
print(crossent.softmax_entropy(jax.numpy.zeros((300, 1024)), base=2).mean().round(3))"""
    stored = []
    for _ in range(2):
        run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert run.stdout == "10.0\n", run.stderr
        stored.append(sorted(tmp_path.iterdir()))
    assert stored[0] == stored[1] != []
