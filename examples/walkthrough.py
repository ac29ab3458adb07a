"""From the information in one outcome to the loss of a batch of sequences, with worked values."""

import numpy as np

import crossent

np.set_printoptions(precision=6, suppress=True, floatmode="fixed")

print("1. Information and entropy")
p = [0.375, 0.25, 0.25, 0.125]
print(f"outcomes of probability {p} carry {crossent.information(p, base=2)} bits")
print(f"their entropy, the average of that, is {crossent.entropy(p, base=2):.6f} bits")

print("\n2. Cross-entropy of predictions against labels")
labels = [[1, 0, 0, 0], [0, 0, 0, 1]]
predictions = [[0.8, 0.1, 0.1, 0.0], [0.7, 0.1, 0.1, 0.1]]
costs = crossent.cross_entropy(labels, predictions, base=2)
for label, prediction, cost in zip(labels, predictions, costs, strict=True):
    print(f"{label} against {prediction} costs {cost:.6f} bits")
print(f"in total {costs.sum():.6f} bits")

print("\n3. From logits")
logits = [3, 1, -3]
loss, gradient = crossent.softmax_cross_entropy_and_grad(logits, 0)
print(f"softmax of {logits} is {crossent.softmax(logits)}")
print(f"class 0 costs {crossent.softmax_cross_entropy(logits, 0, base=2):.6f} bits")
print(f"from the rounded 0.88 it would be {crossent.information(0.88, base=2):.6f} bits")
print(f"in nats it costs {loss:.6f}, with gradient {gradient}")

print("\n4. Sequence loss: 3 sequences of 2 steps, with 4 classes")
logits = np.array(
    [[[1, 2, 3, 4], [5, 2, 2, 2]], [[3, 3, 3, 3], [4, 4, 4, 4]], [[5, 5, 5, 5], [6, 6, 6, 6]]],
    np.float32,
)
targets = np.array([[0, 1], [2, 1], [3, 0]])
steps = crossent.sequence_loss(
    logits, targets, average_across_timesteps=False, average_across_batch=False
)
print(f"logits\n{logits}\n\nsoftmax\n{crossent.softmax(logits)}")
print(f"\nits log\n{crossent.log_softmax(logits)}\n\ntargets\n{targets}")
print(f"\nthe loss at each step, which is minus the log at the target\n{steps}")
print(f"\nthe mean is {crossent.sequence_loss(logits, targets):.7f} nats")
