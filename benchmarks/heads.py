"""The heads of TRL, of a masked model and of a model with LoRA, patched and not.

python -m benchmarks.heads [trl] [masked] [lora]
"""

import copy
import sys
from collections.abc import Callable, Iterator

import torch
import transformers
from torch import Tensor, nn

import crossent.hf
from benchmarks.timing import print_table, processor, race

ROUNDS = 2
Step = Callable[[], Tensor]
Case = tuple[str, Step, Step]
"""A name, and a forward and backward pass that gives its loss: unpatched, and patched."""


def backward(loss: Callable[[], Tensor], leaves: list[Tensor]) -> Step:
    def step() -> Tensor:
        value = loss()
        torch.autograd.grad(value, leaves, allow_unused=True)
        return value.detach()

    return step


def trl_cases() -> Iterator[Case]:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as CHUNK

    from crossent.trl import heads

    rows, width, classes = 1024, 256, 49_152
    student, teacher = (
        [torch.randn(rows, width), torch.randn(classes, width) / width**0.5] for _ in range(2)
    )
    leaves, targets = [part.requires_grad_() for part in student], torch.randint(classes, (rows,))

    def case(name: str, functions: tuple[Callable, Callable], *arguments: object) -> Case:
        steps = (
            backward(lambda f=f: f(*student, None, *arguments)[0].mean(), leaves) for f in functions
        )
        return f"TRL {name}", *steps

    log_probs = ChunkedLogProbFunction.apply, heads.log_probs
    for name, outputs in {"SFT": ("entropy", "is_top1"), "DPO": tuple(heads.OUTPUTS)}.items():
        yield case(name, log_probs, targets, 1.0, CHUNK, None, 1.0, outputs)
    divergences = ChunkedDivergenceFunction.apply, heads.divergence
    yield case("distillation, KL", divergences, *teacher, None, 0.0)


def model_case(name: str, model: nn.Module, **inputs: Tensor) -> Case:
    """The two models share their weights."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    leaves = [weight for weight in model.parameters() if weight.requires_grad]
    models = model.train(), crossent.hf.patch(twin).train()
    return name, *(backward(lambda each=each: each(**inputs).loss, leaves) for each in models)


def masked_cases() -> Iterator[Case]:
    """XLM-R base, with random weights."""
    config = transformers.XLMRobertaConfig(
        vocab_size=250_002, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    tokens = torch.randint(3, config.vocab_size, (8, 256))
    labels = tokens.masked_fill(torch.rand(tokens.shape) >= 0.15, -100)
    model = transformers.XLMRobertaForMaskedLM(config)
    yield model_case("XLM-R base, whole model", model, input_ids=tokens, labels=labels)


def lora_cases() -> Iterator[Case]:
    """The sizes of distilgpt2, with LoRA on its attention and its head."""
    from peft import LoraConfig, get_peft_model

    config = transformers.GPT2Config(
        n_layer=6, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, tie_word_embeddings=False
    )
    lora = LoraConfig(target_modules=["c_attn", "lm_head"], init_lora_weights=False)
    model = get_peft_model(transformers.GPT2LMHeadModel(config), lora)
    tokens = torch.randint(config.vocab_size, (2, 256))
    yield model_case("LoRA on the head, whole model", model, input_ids=tokens, labels=tokens)


def measure(name: str, plain: Step, patched: Step) -> list[str]:
    losses: dict[Step, Tensor] = {}
    steps = {"plain": plain, "patched": patched}
    seconds = race({n: lambda s=s: losses.update({s: s()}) for n, s in steps.items()}, ROUNDS)
    torch.testing.assert_close(losses[patched], losses[plain], rtol=1e-4, atol=0)
    before, after = seconds.values()
    return [name, f"{before:.2f}", f"{after:.2f}", f"{before / after:.2f}x"]


def main() -> None:
    groups = {"trl": trl_cases, "masked": masked_cases, "lora": lora_cases}
    names = sys.argv[1:] or list(groups)
    if not set(names) <= set(groups):
        raise SystemExit(__doc__)
    torch.manual_seed(0)
    print_table(
        f"Seconds for forward and backward, in float32, on {processor()}",
        ["case", "unpatched", "patched", "speed"],
        (measure(*case) for name in names for case in groups[name]()),
    )


if __name__ == "__main__":
    main()
