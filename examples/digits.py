"""Softmax regression on scikit-learn's handwritten digits, with no autograd. Needs scikit-learn."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import crossent

STEPS, LEARNING_RATE, WEIGHT_DECAY = 500, 1.0, 1e-4

images, digits = load_digits(return_X_y=True)
train_x, test_x, train_y, test_y = train_test_split(
    (images / 16).astype(np.float32), digits, stratify=digits, random_state=0
)
weight, bias = np.zeros((64, 10), np.float32), np.zeros(10, np.float32)

for step in range(STEPS):
    logits = train_x @ weight + bias
    loss, gradient = crossent.softmax_cross_entropy_and_grad(logits, train_y, out=logits)
    weight -= LEARNING_RATE * (train_x.T @ gradient + WEIGHT_DECAY * weight)
    bias -= LEARNING_RATE * gradient.sum(axis=0)
    if step % 100 == 0:
        print(f"step {step:3}: training loss {loss:.4f} nats")

held_out = crossent.token_stats(test_x @ weight + bias, test_y)
print(f"held-out loss: {-held_out.log_prob.mean():.4f} nats")
print(f"held-out accuracy: {np.mean(held_out.argmax == test_y):.2%}")
