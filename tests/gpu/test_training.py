"""Whole models and large layers, on a real GPU."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import crossent

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def error(found, exact):
    return float((found.double() - exact).norm() / exact.norm())


def make_layer(rows, hidden, classes):
    torch.manual_seed(0)
    states = torch.randn(rows, hidden, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(classes, hidden, device="cuda", dtype=torch.bfloat16) * 3 * hidden**-0.5
    return [states, weight], torch.randint(classes, (rows,), device="cuda")


def step(loss, layer, labels):
    leaves = [part.detach().requires_grad_() for part in layer]
    value = loss(*leaves, labels)
    return value.detach(), *torch.autograd.grad(value, leaves)


def unfused(hidden, weight, labels):
    logits = hidden @ weight.T
    return cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels)


@pytest.mark.parametrize("ignored", [0, 1500])
@pytest.mark.parametrize("workspace", [None, 700 << 20, 200 << 20])
def test_a_large_layer_is_no_worse_than_an_unfused_one(workspace, ignored):
    """Each processor takes many blocks here, and the workspaces reach each route."""
    layer, labels = make_layer(4001, 1544, 100_003)
    labels[100 : 100 + ignored] = -100
    exact = step(unfused, [part.double() for part in layer], labels)
    ours = step(lambda *a: crossent.linear_cross_entropy(*a, workspace=workspace), layer, labels)
    assert error(ours[0], exact[0]) < 1e-5
    for found, plain, gradient in zip(ours, step(unfused, layer, labels), exact, strict=True):
        assert found.shape == gradient.shape
        assert error(found, gradient) <= max(error(plain, gradient), 1e-5)


def test_more_than_2_to_the_31_packed_logits():
    if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 16 << 30:
        pytest.skip("needs 16 GiB of GPU memory")
    layer, labels = make_layer(22_000, 64, 100_003)
    options = {"workspace": 10 << 30, "reduction": "sum"}
    found = step(lambda *a: crossent.linear_cross_entropy(*a, **options), layer, labels)[1]
    exact = step(unfused, [layer[0][-8:].double(), layer[1].double()], labels[-8:])[1] * 8
    assert error(found[-8:], exact) < 2**-8


def test_in_the_cuda_graphs_of_torch_compile():
    layer, labels = make_layer(300, 64, 5001)

    def loss(hidden, weight, labels):
        logits = crossent.softmax_cross_entropy(hidden * 2, labels % 64)
        return logits + crossent.linear_cross_entropy(hidden * 2, weight, labels)

    torch.compiler.reset()
    compiled = torch.compile(loss, mode="reduce-overhead", fullgraph=True)
    for turn in range(4):
        labels[: 40 * turn] = -100
        for pair in zip(step(compiled, layer, labels), step(loss, layer, labels), strict=True):
            assert error(pair[0], pair[1].double()) < 2**-8


@pytest.mark.parametrize("autocast", [False, True])
def test_a_patched_model(autocast):
    pytest.importorskip("transformers")
    import crossent.hf
    from hf.tiny import batch, tiny
    from hf.tiny import step as model_step

    inputs = {name: values.cuda() for name, values in batch().items()}
    exact = model_step(tiny().cuda().double(), inputs)
    patched = tiny().cuda()
    crossent.hf.patch(patched)
    with torch.autocast("cuda", torch.bfloat16, autocast):
        (output, gradients), plain = (model_step(one, inputs) for one in (patched, tiny().cuda()))
    assert error(output.loss.detach(), exact[0].loss.detach()) < (1e-2 if autocast else 1e-5)
    for name, gradient in exact[1].items():
        assert error(gradients[name], gradient) <= max(2 * error(plain[1][name], gradient), 1e-5)


def test_a_trainer(tmp_path):
    pytest.importorskip("transformers")
    import crossent.hf
    from hf.tiny import tiny
    from hf.training import assert_same_training

    crossent.hf.patch(model := tiny())
    assert_same_training(model, tiny(), tmp_path, use_cpu=False)
    assert model.device.type == "cuda"


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_a_language_models_score(dtype, tolerance):
    pytest.importorskip("transformers")
    from crossent.evaluate import score_text
    from lm.tiny import TEXT, byte_level_tokenizer, encode, language_model, rolling_surprisal

    tokenizer, windows = byte_level_tokenizer(), {"context": 7, "stride": 3}
    expected = rolling_surprisal(language_model(), encode(tokenizer, TEXT), **windows)
    found = score_text(language_model().to("cuda", dtype), TEXT, tokenizer=tokenizer, **windows)
    assert found.nats == pytest.approx(expected.sum(), rel=tolerance)


def test_a_group_over_nccl(tmp_path):
    layer, labels = make_layer(300, 64, 5001)
    store = f"file://{tmp_path}/store"
    torch.distributed.init_process_group("nccl", store, world_size=1, rank=0)
    try:
        group = torch.distributed.group.WORLD
        found = step(lambda *a: crossent.linear_cross_entropy(*a, group=group), layer, labels)
    finally:
        torch.distributed.destroy_process_group()
    for pair in zip(found, step(unfused, [part.double() for part in layer], labels), strict=True):
        assert error(*pair) < 2**-8
