"""The replacements for TRL's functions, against their definitions in float64, and the refusals."""

import pytest
import torch
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction
from trl.kernels.chunked_logprob import ChunkedLogProbFunction
from trl.trainer import distillation_trainer, utils

import crossent.trl
import trl
from crossent.trl import heads

CLASSES = 5003


def layer(rows=6, width=8, size=1.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = (rows, width), (CLASSES + 2, width), (CLASSES + 2,)
    return [(size * torch.randn(shape, generator=generator)).requires_grad_() for shape in shapes]


def logits_of(parts, scale=1.0, cap=None, temperature=1.0):
    logits = scale * torch.nn.functional.linear(*(part.double() for part in parts))[:, :CLASSES]
    return (logits if cap is None else cap * torch.tanh(logits / cap)) / temperature


def assert_same(found, expected, parts):
    """Values, and the gradients of a weighted sum of those that have one."""
    torch.testing.assert_close([f.double() for f in found], expected, rtol=1e-5, atol=1e-5)
    assert [f.requires_grad for f in found] == [e.requires_grad for e in expected]
    totals = [
        sum((v * torch.arange(v.numel()).cos().view(v.shape)).sum() for v in values)
        for values in (found, expected)
    ]
    gradients = (torch.autograd.grad(total, parts) for total in totals)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("scale", "cap", "temperature"), [(1.0, None, 1.0), (0.5, 4.0, 0.7)])
@pytest.mark.parametrize("supported", [False, True])
@pytest.mark.parametrize("scored", [False, True])
def test_every_output(scale, cap, temperature, supported, scored):
    parts = layer()
    logits = logits_of(parts, scale, cap, temperature)
    targets = torch.tensor([logits[0].argmax(), 1, 5002, 7, 7, 0])
    support = torch.stack([targets, targets // 2, torch.tensor([9, -1, 4000, 7, -1, -1])], dim=1)
    scores = support.flip(1)
    options = tuple(heads.OUTPUTS), support if supported else None, scores if scored else None
    found = heads.log_probs(*parts, targets, temperature, 0, cap, scale, *options, CLASSES)

    whole = within = logits.log_softmax(-1)
    if supported:
        inside = (support[..., None] == torch.arange(CLASSES)).any(1)
        within = logits.masked_fill(~inside, -torch.inf).log_softmax(-1)
    expected = [
        within.gather(1, targets[:, None])[:, 0],
        -(whole.exp() * whole).sum(-1),
        (2 * whole).logsumexp(-1).detach(),
        logits.mean(-1).detach(),
        (logits.argmax(-1) == targets).double(),
    ]
    if scored:
        expected.append(within.gather(1, scores.clamp(min=0)).masked_fill(scores < 0, 0.0))
    assert (found[5] is not None) == scored
    assert_same(found[: len(expected)], expected, parts)


@pytest.mark.parametrize("name", heads.OUTPUTS)
@pytest.mark.parametrize("size", [1e-3, 10.0])
def test_one_output_of_flat_and_of_certain_rows(name, size):
    arguments = *layer(size=size), torch.arange(6), 1.0, 512, None, 1.0, (name,)
    expected = ChunkedLogProbFunction.apply(*arguments)
    found = heads.log_probs(*arguments)[: len(expected)]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_no_rows():
    """On a GPU, TRL passes only the rows that count."""
    parts, none = layer(rows=0), torch.zeros((0, 2), dtype=torch.long)
    for ids in (None, none):
        found = heads.log_probs(*parts, none[:, 0], 1.0, 0, support_ids=ids, score_ids=ids)
        assert [len(value) for value in found[:5]] == [0] * 5
        assert not torch.autograd.grad(found[0].sum(), parts[1])[0].any()


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_divergence(beta):
    student, teacher = layer(), layer(width=5, seed=1)
    found = heads.divergence(*student, *teacher, beta, 0.7, 0.5, 4.0, 0.9, None, CLASSES)
    s = logits_of(student, 0.5, 4.0, 0.7).softmax(-1)
    t = logits_of(teacher, 0.9, None, 0.7).softmax(-1).detach()

    def kl(p, q):
        return (p * (p / q).log()).sum(-1)

    mixture = beta * t + (1 - beta) * s
    between = beta * kl(t, mixture) + (1 - beta) * kl(s, mixture)
    expected = {0.0: kl(t, s), 1.0: kl(s, t)}.get(beta, between)
    assert (
        torch.autograd.grad(found[0].sum(), teacher, None, True, allow_unused=True) == (None,) * 3
    )
    assert_same(found, [expected, -(s * s.log()).sum(-1).detach()], student)


def in_place():
    return utils._ChunkedLogProbFunction, distillation_trainer.ChunkedDivergenceFunction


def test_patch_is_repeatable_and_undone():
    before, random_state = in_place(), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        crossent.trl.patch()
    crossent.trl.patch()
    assert not set(in_place()) & set(before)
    assert torch.equal(torch.get_rng_state(), random_state)
    crossent.trl.unpatch()
    crossent.trl.unpatch()
    assert in_place() == before == (ChunkedLogProbFunction, ChunkedDivergenceFunction)


def test_a_head_that_zero_3_partitions_is_left_to_trl():
    crossent.trl.patch()
    parts = layer()
    parts[1].ds_id = 0
    with pytest.warns(UserWarning, match="no effect under DeepSpeed ZeRO-3"):
        found = utils._ChunkedLogProbFunction.apply(*parts, torch.arange(6), 1.0, 512)
    assert "ChunkedLogProbFunction" in type(found[0].grad_fn).__name__


class OtherValue(ChunkedDivergenceFunction):
    @classmethod
    def apply(cls, *arguments):
        value, entropy = ChunkedDivergenceFunction.apply(*arguments)
        return value, 1.01 * entropy


class OtherGradient(ChunkedDivergenceFunction):
    @staticmethod
    def backward(ctx, gradient, _):
        return ChunkedDivergenceFunction.backward(ctx, 2 * gradient, None)


class OtherParameters(ChunkedDivergenceFunction):
    @staticmethod
    def forward(ctx, teacher_hidden, top_k):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("changed", "reason"),
    [(OtherValue, "result 1"), (OtherGradient, "gradient"), (OtherParameters, "top_k")],
)
def test_a_changed_function_is_refused(changed, reason, monkeypatch):
    monkeypatch.setattr(distillation_trainer, "ChunkedDivergenceFunction", changed)
    with pytest.raises(RuntimeError, match=f"ChunkedDivergenceFunction differs.*{reason}"):
        crossent.trl.patch()
    assert in_place() == (ChunkedLogProbFunction, changed)


@pytest.mark.parametrize("version", ["1.0.0", "1.22.0"])
def test_another_version_is_refused(version, monkeypatch):
    monkeypatch.setattr(trl, "__version__", version)
    with pytest.raises(RuntimeError, match=f"TRL {version}: crossent supports"):
        crossent.trl.patch()
