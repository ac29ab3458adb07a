"""A CSV parser whose limit on the size of a cell belongs to crossent alone."""

import importlib.util
from types import ModuleType


def private_csv_module(longest_cell: int) -> ModuleType:
    """Return a new instance of the module behind `csv`, with its own `reader` and `Error`.

    The default limit of 128 KiB is less than a document or a list of logits can take, and
    `csv.field_size_limit` would change it for the whole process.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(longest_cell)
    return module
