"""Fine-tune a causal language model with `Trainer`, without ever storing its logits.

python examples/finetune.py                  # distilgpt2 on Python's language reference
python examples/finetune.py --text book.txt --steps 200 --save tuned
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

import crossent.hf


def parse_arguments(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="UTF-8; by default Python's language reference")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
    parser.add_argument("--bf16", action="store_true", help="mixed precision")
    parser.add_argument("--save", type=Path, help="a folder for the tuned model")
    parser.add_argument("--no-patch", action="store_true", help="use the model's own loss")
    return parser.parse_args(arguments)


def finetune(options: argparse.Namespace, *callbacks: TrainerCallback) -> Trainer:
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < options.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, but --length is {options.length}")
    sequences = tokens.unfold(0, options.length, options.length)

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if not options.no_patch:
        crossent.hf.patch(model)  # the only line that crossent needs

    with tempfile.TemporaryDirectory() as scratch:
        trainer = Trainer(
            model,
            TrainingArguments(
                scratch,
                max_steps=options.steps,
                per_device_train_batch_size=options.batch_size,
                bf16=options.bf16,
                use_cpu=not torch.accelerator.is_available(),
                logging_steps=1,
                save_strategy="no",
                dataloader_pin_memory=torch.cuda.is_available(),
            ),
            train_dataset=[{"input_ids": row, "labels": row} for row in sequences],
            processing_class=tokenizer,
            data_collator=torch.utils.data.default_collate,
            callbacks=list(callbacks),
        )
        trainer.train()
    if options.save:
        trainer.save_model(options.save)
    return trainer


if __name__ == "__main__":
    finetune(parse_arguments())
