"""PyTorch tensors."""

import torch

from crossent.frameworks.versions import require

require(torch, (2, 11))
