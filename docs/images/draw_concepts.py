"""Draw the pictures of docs/concepts.md: python docs/images/draw_concepts.py"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import crossent

BLUE, ORANGE = "#2b6cb0", "#c05621"
FAIR, BENT = [0.5, 0.5], [0.9, 0.1]


def mark(panel, x, y, text, offset):
    panel.plot(x, y, "o", color=ORANGE)
    panel.annotate(text, (x, y), offset, textcoords="offset points")


def draw_coin():
    figure = Figure(figsize=(9, 3.3), layout="constrained")
    left, right = figure.subplots(1, 2)

    p = np.linspace(0.02, 1, 200)
    left.plot(p, crossent.information(p, base=2), color=BLUE)
    for chance, text in (0.5, "1 in 2: 1 bit"), (0.125, "1 in 8: 3 bits"):
        mark(left, chance, crossent.information(chance, base=2), text, (8, 5))
    left.set(title="A rare outcome carries more information", xlim=(0, 1), ylim=(0, 6))
    left.set(xlabel="probability of the outcome", ylabel="information, bits")

    heads = np.linspace(0, 1, 401)
    right.plot(heads, crossent.entropy(np.stack([heads, 1 - heads], -1), base=2), color=BLUE)
    for coin, name, offset in (FAIR, "fair", (-30, 9)), (BENT, "bent", (-82, -4)):
        bits = crossent.entropy(coin, base=2)
        mark(right, coin[0], bits, f"{name}: {bits:.2f} bits", offset)
    right.set(title="A fair coin is the hardest to predict", xlim=(0, 1), ylim=(0, 1.15))
    right.set(xlabel="probability of heads", ylabel="entropy, bits")

    for panel in left, right:
        panel.spines[["top", "right"]].set_visible(False)
    return figure


def draw_divergence():
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    panel = figure.subplots()
    cases = [
        "The coin is bent,\nand you believe it fair",
        "The coin is fair,\nand you believe it bent",
    ]
    truths, beliefs = [BENT, FAIR], [FAIR, BENT]
    entropies = crossent.entropy(truths, base=2)
    divergences = crossent.kl_divergence(truths, beliefs, base=2)
    for name, widths, starts, colour in (
        ("entropy", entropies, 0, BLUE),
        ("KL divergence", divergences, entropies, ORANGE),
    ):
        bars = panel.barh(cases, widths, 0.65, starts, color=colour)
        panel.bar_label(bars, fmt=f"{name} {{:.3f}}", label_type="center", color="white")
    totals = crossent.cross_entropy(truths, beliefs, base=2)
    panel.bar_label(bars, [f"cross-entropy {total:.3f}" for total in totals], padding=6)
    panel.set(title="Cross-entropy is entropy plus the cost of a wrong belief")
    panel.set(xlabel="average surprise at a toss, bits", xlim=(0, 2.2))
    panel.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    draw_coin().savefig(Path(__file__).with_name("coin.png"), dpi=110)
    draw_divergence().savefig(Path(__file__).with_name("divergence.png"), dpi=110)
