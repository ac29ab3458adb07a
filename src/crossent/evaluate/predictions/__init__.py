"""The cross-entropy of predictions: `decide` finds how to read them, and `scoring` scores."""
