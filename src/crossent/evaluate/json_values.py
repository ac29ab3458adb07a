"""Converts results to the types that JSON has."""

import dataclasses
import math
from typing import Any


def json_value(value: Any) -> Any:
    """Return `value` with dataclasses as dicts and arrays as lists.

    JSON has no infinity or NaN, so those become the strings "inf" and "nan".
    """
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(item) for item in value]
    if isinstance(value, float):
        # Adding 0 turns -0 into 0.
        return value + 0.0 if math.isfinite(value) else str(value)
    return value
