"""DDP and FSDP2 in two processes, over gloo on loopback, against one unpatched process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers.trainer_pt_utils import LabelSmoother

from hf.ranks import RANKS, SETUPS, SMOOTHED, inputs_for, model_for
from hf.tiny import assert_same_gradients, batch, gradients


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "hf.ranks", str(rank), str(folder)],
            cwd=Path(__file__).parents[1],
            env=environment,
        )
        for rank in range(RANKS)
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


def in_one_process(setup, kind):
    model = model_for(setup)
    losses = [model(**inputs_for(kind, rank)).loss for rank in range(RANKS)]
    (sum(losses) / RANKS).backward()
    return [loss.detach() for loss in losses], gradients(model)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("kind", ["usual", "all ignored", "usual again"])
def test_values_and_gradients_match_one_process(ranks, setup, kind):
    losses, expected = in_one_process(setup, kind)
    for results, loss in zip(ranks, losses, strict=True):
        found = results[setup, kind]
        assert found["fused"]
        torch.testing.assert_close(found["loss"], loss, rtol=1e-5, atol=0)
        assert_same_gradients(found["gradients"], expected)


@pytest.mark.parametrize("setup", SETUPS)
def test_a_bad_label_hangs_no_rank_and_shows_on_all(ranks, setup):
    good, bad = (results[setup, "bad label"] for results in ranks)
    assert good["loss"].isfinite()
    assert bad["loss"].isnan()
    assert "label 100 is out of range for 97 classes on rank 1" in bad["said"]
    assert all(found["gradients"]["model.norm.weight"].isnan().all() for found in (good, bad))


@pytest.mark.parametrize("setup", SMOOTHED)
def test_what_trainer_asks_for_matches_one_process(ranks, setup):
    model = model_for(setup)
    for rank, results in enumerate(ranks):
        output = model(**batch(rank))
        torch.testing.assert_close(results[setup, "evaluation"], {"loss": output.loss})
        labels = batch(rank)["labels"]
        mean = LabelSmoother(0.1)(output, labels, shift_labels=True)
        total = mean * (labels[:, 1:] != -100).sum()
        torch.testing.assert_close(results[setup, "smoothed"]["loss"], total)
        (total / RANKS).backward()
    for results in ranks:
        assert_same_gradients(results[setup, "smoothed"]["gradients"], gradients(model))


def test_mixed_precision_matches_the_unpatched_model(ranks):
    for patched, plain in (results["bfloat16"] for results in ranks):
        assert patched["fused"]
        # Every layer runs in bfloat16, whose steps are 2**-8.
        torch.testing.assert_close(patched["loss"], plain["loss"], rtol=2**-7, atol=0)
        assert_same_gradients(patched["gradients"], plain["gradients"], 2**-5)


def test_a_tensor_parallel_head_is_refused(ranks):
    assert all("tensor parallelism" in results["tensor parallel"] for results in ranks)
