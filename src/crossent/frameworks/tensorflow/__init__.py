"""TensorFlow tensors."""

import tensorflow

from crossent.frameworks.versions import require

require(tensorflow, (2, 22))
