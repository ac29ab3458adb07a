"""Cut half of a language model's layers, and mend it by distillation from a saved reference.

python examples/distil_from_reference.py     # distilgpt2 on Python's language reference
python examples/distil_from_reference.py --text book.txt --steps 500 --save student
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoModelForCausalLM, TrainingArguments, set_seed

from crossent.evaluate import score_text
from crossent.hf import DistillationTrainer, Reference


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--teacher", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="UTF-8; by default Python's language reference")
    parser.add_argument("--characters", type=int, default=80_000, help="how much of it to use")
    parser.add_argument("--context", type=int, default=128, help="tokens in a window")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--save", type=Path, help="a folder for the student")
    return parser.parse_args(arguments)


def lower_half(teacher: str) -> torch.nn.Module:
    layers = AutoConfig.from_pretrained(teacher).num_hidden_layers // 2
    return AutoModelForCausalLM.from_pretrained(teacher, num_hidden_layers=layers, dtype="float32")


def report(when: str, reference: Path, student: torch.nn.Module) -> None:
    found = score_text(reference, against=student).against
    print(
        f"KL {when}: {found.kl_divergence:.3f} nats a token; "
        f"perplexity {found.perplexity_ratio:.2f} times the teacher's"
    )


def main(arguments: list[str] | None = None) -> None:
    options = parse_arguments(arguments)
    set_seed(0)
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    text = text[: options.characters]
    split = len(text) * 9 // 10

    with tempfile.TemporaryDirectory() as scratch:
        # The teacher runs only here. `crossent lm TEACHER FILE --save FOLDER` does the same.
        training, held_out = Path(scratch, "training.ref"), Path(scratch, "held-out.ref")
        score_text(options.teacher, text[:split], context=options.context, save=training)
        score_text(options.teacher, text[split:], context=options.context, save=held_out)

        student = lower_half(options.teacher)
        report("before", held_out, student)
        reference = Reference(training)
        trainer = DistillationTrainer(
            student,
            TrainingArguments(
                Path(scratch, "checkpoints"),
                max_steps=options.steps,
                per_device_train_batch_size=2,
                learning_rate=3e-4,
                logging_steps=10,
                save_strategy="no",
                use_cpu=not torch.accelerator.is_available(),
                dataloader_pin_memory=torch.cuda.is_available(),
            ),
            train_dataset=reference,
            processing_class=reference.tokenizer,
        )
        trainer.train()
        report("after", held_out, student)
    if options.save:
        trainer.save_model(options.save)


if __name__ == "__main__":
    main()
