"""JAX arrays."""

import jax

from crossent.frameworks.versions import require

require(jax, (0, 10))
