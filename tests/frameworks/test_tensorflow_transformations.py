"""Every function in each of TensorFlow's modes, and where the CPU kernels run."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import crossent
import everything
from crossent.frameworks.tensorflow import modes, native

SPECS = [tf.TensorSpec([None, *array.shape[1:]], array.dtype) for array in everything.inputs(1)]


def step(logits, labels, p):
    with tf.GradientTape() as tape:
        tape.watch(logits)
        found = everything.results(logits, labels, p)
        total = sum(map(tf.reduce_sum, found))
    return found, tape.gradient(total, logits)


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_gradients_in(mode):
    arrays = everything.inputs(5)
    traced = tf.function(step, SPECS, autograph=False, jit_compile=mode == "xla")
    with mock.patch.object(native, "on_arrays", side_effect=native.on_arrays) as kernel:
        found, gradient = (step if mode == "eager" else traced)(*map(tf.constant, arrays))
    everything.check(found, gradient.numpy(), arrays)
    assert kernel.call_count == 0 if mode == "xla" else kernel.call_count > 2 * len(found)


@pytest.mark.parametrize(("rows", "calls"), [(8, 0), (8000, 1)])
def test_a_graph_calls_the_kernel_unless_it_is_small(rows, calls):
    entropy = tf.function(lambda x: crossent.softmax_entropy(x, base=2), autograph=False)
    with mock.patch.object(native, "on_arrays", side_effect=native.on_arrays) as kernel:
        np.testing.assert_allclose(entropy(tf.zeros((rows, 4))), 2, rtol=1e-6)
    assert kernel.call_count == calls


def test_a_jacobian():
    logits = tf.constant([0.0, 0.0])
    with tf.GradientTape() as tape:
        tape.watch(logits)
        p = crossent.softmax(logits)
    np.testing.assert_array_equal(tape.jacobian(p, logits), [[0.25, -0.25], [-0.25, 0.25]])


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
@pytest.mark.parametrize("options", [None, {}, {"jit_compile": True}])
def test_the_gradient_of_a_16_bit_softmax(dtype, options):
    def gradient(logits):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            first = crossent.softmax(logits)[0]
        return tape.gradient(first, logits)

    function = gradient if options is None else tf.function(gradient, autograph=False, **options)
    found = function(tf.zeros(2, dtype))
    assert found.dtype == dtype
    np.testing.assert_array_equal(found, [0.25, -0.25])


def test_what_is_watched():
    watched, pushed, constant = (tf.constant(float(k)) for k in range(3))
    assert not modes.is_watched(watched)
    with tf.GradientTape() as tape, tf.autodiff.ForwardAccumulator(pushed, constant):
        tape.watch(watched)
        assert [*map(modes.is_watched, (watched, pushed, constant))] == [True, True, False]


def run(code):
    prologue = "import numpy as np, tensorflow as tf\n"
    done = subprocess.run([sys.executable, "-c", prologue + code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [float(word) for word in done.stdout.split()]


def test_a_saved_model_runs_without_crossent(tmp_path):
    def entropy(logits):
        return crossent.softmax_entropy(logits, base=2)

    module = tf.Module()
    module.entropy = tf.function(entropy, [tf.TensorSpec([None, 4])], autograph=False)
    assert module.entropy(tf.zeros((1, 4))) == 2
    tf.saved_model.save(module, tmp_path, module.entropy.get_concrete_function())
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    code = f"""import sys; sys.modules["crossent"] = None
print(float(tf.saved_model.load({str(tmp_path)!r}).entropy(tf.zeros((3, 4)))[2]))"""
    assert run(code) == [2]


def test_programs_of_tensorflow_1_and_the_numerics_check():
    code = """import crossent
v1 = tf.compat.v1
zeros, labels, weights = np.zeros((2, 3, 4), "f"), [[1] * 3] * 2, [[1.0, 2, 0]] * 2

def session():
    with tf.Graph().as_default(), v1.Session() as session:
        logits = v1.placeholder(tf.float32, [None, None, 4])
        targets, mask = (v1.placeholder(dtype, [None, None]) for dtype in (tf.int32, tf.float32))
        loss = crossent.sequence_loss(logits, targets, mask)
        each = crossent.sequence_loss(logits, targets, mask, True, False)
        feed = {logits: zeros, targets: labels, mask: weights}
        print(*session.run([loss, each[1], tf.gradients(loss, logits)[0][0, 0, 1]], feed))

def step(logits):
    with tf.GradientTape() as tape:
        tape.watch(logits)
        loss = crossent.sequence_loss(logits, labels, weights)
    return loss, loss, tape.gradient(loss, logits)[0, 0, 1]

tf.debugging.enable_check_numerics()
for function in step, tf.function(step, autograph=False):
    print(*map(float, function(tf.constant(zeros))))
tf.debugging.disable_check_numerics()
session()
v1.disable_v2_behavior()
session()"""
    np.testing.assert_allclose(run(code), [np.log(4), np.log(4), -0.125] * 4, rtol=1e-6)
