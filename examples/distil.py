"""Distil a small model from a larger one's saved top-k predictions, without storing logits.

The teacher's file holds K ids and log-probabilities a token. What is left over counts as one more
class, so the loss is a true KL divergence between two distributions over K + 1 classes.
"""

import tempfile
from pathlib import Path

import torch
from torch import nn

import crossent

VOCABULARY, K = 500, 16


def make_model(width: int) -> nn.ModuleDict:
    """It predicts the next token from the last one."""
    return nn.ModuleDict(
        {"body": nn.Embedding(VOCABULARY, width), "head": nn.Linear(width, VOCABULARY, bias=False)}
    )


def save_predictions(teacher: nn.ModuleDict, tokens: torch.Tensor, path: Path) -> None:
    with torch.no_grad():
        hidden, weight = teacher.body(tokens), teacher.head.weight
        ids = crossent.linear_top_k(hidden, weight, K).ids
        log_prob, log_rest = crossent.linear_log_probs_at(hidden, weight, ids)
    torch.save({"ids": ids, "log_p": torch.cat([log_prob, log_rest[:, None]], -1)}, path)


def train(student: nn.ModuleDict, tokens: torch.Tensor, path: Path) -> None:
    saved, optimiser = torch.load(path), torch.optim.Adam(student.parameters(), 0.03)
    for _ in range(150):
        found = crossent.linear_log_probs_at(
            student.body(tokens), student.head.weight, saved["ids"]
        )
        log_q = torch.cat([found.log_prob, found.log_rest[:, None]], -1)
        optimiser.zero_grad()
        crossent.softmax_kl_divergence(saved["log_p"], log_q).mean().backward()
        optimiser.step()


@torch.no_grad()
def whole_divergence(tokens: torch.Tensor, *models: nn.ModuleDict) -> float:
    layers = [part for model in models for part in (model.body(tokens), model.head.weight)]
    return crossent.linear_kl_divergence(*layers).mean().item()


torch.manual_seed(0)
teacher, student, tokens = make_model(64), make_model(24), torch.arange(VOCABULARY)
teacher.head.weight.data *= 10  # A confident teacher.
print(f"KL before: {whole_divergence(tokens, teacher, student):.3f}")
with tempfile.TemporaryDirectory() as folder:
    save_predictions(teacher, tokens, Path(folder, "teacher.pt"))
    train(student, tokens, Path(folder, "teacher.pt"))
print(f"KL after: {whole_divergence(tokens, teacher, student):.3f}")
