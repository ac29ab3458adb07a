"""A vocabulary split over three processes, against one process."""

import os
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import crossent

BOUNDS = [0, 70, 73, 100]


def results_and_gradients(function, *layer, **options):
    layer = [tensor.detach().requires_grad_() for tensor in layer]
    results = function(*layer, **options)
    results = results if isinstance(results, tuple) else (results,)
    total = sum(result.square().sum() for result in results[:3])
    return results, torch.autograd.grad(total, layer)


def on_each_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 3, rank)
    torch.manual_seed(0)
    hidden, weight, bias = (
        torch.randn(s, dtype=torch.float64) for s in ((2, 60, 6), (100, 6), (100,))
    )
    labels, class_weights = torch.randint(100, (2, 60)), torch.rand(100)
    labels[0, :20] = -100
    group, own = dist.group.WORLD, slice(BOUNDS[rank], BOUNDS[rank + 1])

    def loss(h, w, b, labels=labels, **options):
        options |= {"class_weights": class_weights, "label_smoothing": 0.1, "z_loss": 0.01}
        return crossent.linear_cross_entropy(h, w, labels, bias=b, **options)

    def stats(h, w, b, **options):
        return crossent.linear_token_stats(h, w, labels, bias=b, **options)

    def kl(h, w, b, **options):
        return crossent.linear_kl_divergence(h, w, h / 2, w, q_bias=b, **options)

    def js(h, w, b, **options):
        options |= {"mask": labels >= 0, "temperature": 1 + hidden[..., 0] ** 2}
        return crossent.linear_js_divergence(h, w, h / 2, w, q_bias=b, **options)

    def picks(h, w, b, **options):
        ids = torch.stack([labels.clamp(min=-1), labels.clamp(min=-1) // 2], -1)
        return crossent.linear_log_probs_at(h, w, ids, bias=b, **options)

    top = crossent.linear_top_k(hidden, weight[own], 5, group=group)
    assert_close(top, crossent.linear_top_k(hidden, weight, 5))

    mesh = init_device_mesh("cpu", (3,))
    split = [distribute_tensor(tensor, mesh, [Shard(0)]) for tensor in (weight, bias)]
    for function in (loss, stats, kl, js, picks):
        expected, whole = results_and_gradients(function, hidden, weight, bias)
        for workspace in (None, 60_000, 9_000):
            found = results_and_gradients(
                function, hidden, weight[own], bias[own], group=group, workspace=workspace
            )
            assert_close(found, (expected, (whole[0], whole[1][own], whole[2][own])))
        found, gradients = results_and_gradients(function, distribute_tensor(hidden, mesh), *split)
        assert_close((found, [g.full_tensor() for g in gradients]), (expected, list(whole)))

    _, expected = crossent.linear_cross_entropy_and_grad(hidden, weight, labels)
    _, found = crossent.linear_cross_entropy_and_grad(hidden, split[0], labels)
    assert_close((found.hidden, found.weight.full_tensor()), expected[:2])
    for placement in (Shard(1), Replicate()):
        with pytest.raises(ValueError, match="split by rows"):
            loss(hidden, distribute_tensor(weight, mesh, [placement]), None)

    # Nobody is left waiting, whatever one rank or all are given.
    layer, ignored, bad = (
        (hidden, weight[own], bias[own]),
        torch.full_like(labels, -100),
        labels + 100,
    )
    for odd in (ignored, bad):
        with pytest.raises(ValueError, match="ranks 0 and 1 of the group have different batches"):
            loss(*layer, odd if rank == 1 else labels, group=group)
    with pytest.raises(ValueError, match="label out of range"):
        loss(*layer, bad, group=group)
    (nothing,), gradients = results_and_gradients(loss, *layer, labels=ignored, group=group)
    assert not any(tensor.any() for tensor in (nothing, *gradients))
    dist.barrier()
    dist.destroy_process_group()


def test_split_vocabulary(tmp_path):
    command = [sys.executable, __file__, tmp_path / "store"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert run.returncode == 0, run.stderr


def test_a_group_that_is_made_again_under_the_same_name(tmp_path):
    hidden, weight = torch.randn(3, 4, requires_grad=True), torch.randn(5, 4)
    for turn in range(2):
        dist.init_process_group("gloo", f"file://{tmp_path}/{turn}", world_size=1, rank=0)
        try:
            with mock.patch.object(dist, "all_reduce", side_effect=dist.all_reduce) as spy:
                labels = torch.arange(3)
                crossent.linear_cross_entropy(
                    hidden, weight, labels, group=dist.group.WORLD
                ).backward()
            assert spy.call_args.kwargs["group"] is dist.group.WORLD
        finally:
            dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(on_each_rank, (sys.argv[1],), 3)
