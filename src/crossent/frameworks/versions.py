"""What to say when a framework is older than crossent needs, or newer than it knows."""

import re
import warnings
from types import ModuleType


def require(module: ModuleType, lowest: tuple[int, int]) -> None:
    """Raise `ImportError` for a framework that is too old.

    pip checks only those that it installs.
    """
    found = tuple(map(int, re.findall(r"\d+", str(module.__version__))[:2]))
    if found < lowest:
        needed = f"{module.__name__}>={lowest[0]}.{lowest[1]}"
        raise ImportError(
            f"crossent needs {needed}, but {module.__version__} is installed; "
            f'run: pip install "{needed}"'
        )


def warn_of_change(module: ModuleType, cause: object) -> None:
    """Warn that a private name has changed, so that a slower path is taken."""
    warnings.warn(
        f"crossent's kernels do not fit {module.__name__} {module.__version__} ({cause}); "
        "using slower operations",
        RuntimeWarning,
        stacklevel=2,
    )
