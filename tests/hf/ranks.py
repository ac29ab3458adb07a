"""One rank of test_distributed.py: runs every case, and saves what came of it."""

import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, inject_adapter_in_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from crossent.hf import patch
from crossent.hf.call import SMOOTHING, Smoothing
from hf.tiny import VOCABULARY, batch, gradients, tiny

RANKS = 2
SETUPS = ["ddp", "ddp tied", "fsdp", "fsdp tied", "fsdp head", "fsdp norm and head", "fsdp first"]
SETUPS += ["ddp lora", "fsdp lora", "fsdp head lora"]
SMOOTHED = ["ddp", "fsdp", "fsdp head"]
BATCHES = ["usual", "all ignored", "bad label", "usual again"]


def model_for(setup):
    model = tiny(tie_word_embeddings="tied" in setup)
    if "lora" in setup:
        config = LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
        inject_adapter_in_model(config, model).model.norm.requires_grad_()
    return model


def inputs_for(kind, rank):
    inputs = batch(rank) | {"num_items_in_batch": 20}
    if rank == 1 and kind == "all ignored":
        inputs["labels"][:] = -100
    if rank == 1 and kind == "bad label":
        inputs["labels"][1, 2] = VOCABULARY + 3
    return inputs


def distribute(model, setup, **options):
    if setup.startswith("ddp"):
        return DistributedDataParallel(model)
    options["mesh"] = init_device_mesh("cpu", (RANKS,))
    for layer in model.model.layers:
        fully_shard(layer, **options)
    if "norm and head" in setup:
        fully_shard([model.model.norm, model.lm_head], **options)
    elif "head" in setup or "first" in setup:
        fully_shard(model.lm_head, **options)
    return fully_shard(model, **options)


def run_step(model, inputs):
    model.zero_grad()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        output = model(**inputs)
    output.loss.backward()
    whole = {
        name.removeprefix("module."): getattr(value, "full_tensor", value.clone)()
        for name, value in gradients(model).items()
    }
    said = " ".join(str(warning.message) for warning in caught)
    return {
        "loss": output.loss.detach(),
        "fused": output.logits is None,
        "said": said,
        "gradients": whole,
    }


def run_cases(rank):
    results = {}
    for setup in SETUPS:
        model = model_for(setup)
        model = (
            patch(distribute(model, setup)) if "first" in setup else distribute(patch(model), setup)
        )
        for kind in BATCHES:
            results[setup, kind] = run_step(model, inputs_for(kind, rank))

    for setup in SMOOTHED:
        model, inputs = distribute(patch(model_for(setup)), setup), batch(rank)
        with torch.no_grad():
            results[setup, "evaluation"] = dict(
                model.eval()(**inputs, skip_logits=True, use_cache=False)
            )
        inputs[SMOOTHING] = Smoothing(inputs.pop("labels"), 0.1, -100, shift=True)
        results[setup, "smoothed"] = run_step(model.train(), inputs)

    # Accelerate's policy, which also rounds what each sharded module returns.
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.bfloat16)
    results["bfloat16"] = [
        run_step(distribute(model, "fsdp head", mp_policy=policy), inputs_for("usual", rank))
        for model in (patch(tiny()), tiny())
    ]

    model = tiny()
    style = ColwiseParallel(output_layouts=Replicate())
    parallelize_module(model.lm_head, init_device_mesh("cpu", (RANKS,)), style)
    try:
        patch(model)
    except ValueError as error:
        results["tensor parallel"] = str(error)
    return results


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=RANKS,
        timeout=timedelta(seconds=180),
    )
    torch.save(run_cases(rank), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
