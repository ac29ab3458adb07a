"""Makes tables of arrays, tensors and data frames.

A vector becomes a column, and a matrix a list column. Any further axes count as more rows.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from crossent.evaluate.questions import QuestionError, choice
from crossent.evaluate.tables.cells import text_of
from crossent.evaluate.tables.names import is_label, is_score, words
from crossent.evaluate.tables.table import Batch, NoRows, Table

Arrays = dict[str, NDArray[Any]]
Shape = tuple[int, ...]

_CLASS_LIST_WORDS = {"classes", "labels", "names", "categories"}


class ArrayAxes(NamedTuple):
    """How the axes of an array of scores are to be read."""

    row_shape: Shape
    """The sizes of all axes but that of the classes."""
    class_axis: int


def arrow_table(name: str, data: pa.Table) -> Table:
    """Return an Arrow table that is in memory as a `Table`."""

    def scan(positions: Mapping[int, bool], rows: int) -> Iterator[Batch]:
        for batch in data.select(list(positions)).to_batches(rows):
            yield dict(zip(positions, batch.columns, strict=True))

    return Table(name, data.column_names, scan, data.num_rows)


def named_arrays(data: Any, role: str) -> Arrays:
    """Return the arrays in a mapping, records, a pandas object or the output of a `Trainer`.

    Anything else is one array, which is named `role`.
    """
    if hasattr(data, "label_ids") and hasattr(data, "predictions"):
        # A model with several outputs gives its logits first.
        scores = data.predictions[0] if isinstance(data.predictions, tuple) else data.predictions
        data = {"predictions": scores, "label_ids": data.label_ids}
    elif isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        keys = dict.fromkeys(key for row in data for key in row)
        data = {key: [row.get(key) for row in data] for key in keys}
    elif isinstance(data, np.ndarray) and data.dtype.names:
        data = {field: data[field] for field in data.dtype.names}
    if hasattr(data, "iloc"):
        items = list(data.items()) if data.ndim == 2 else [(data.name or role, data)]
    else:
        items = list(data.items()) if hasattr(data, "items") else [(role, data)]
    for key, index in _indexes([value for _, value in items]):
        if key not in dict(items):
            items.append((key, index))
    arrays = {str(key): _array(value) for key, value in items if value is not None}
    if len(arrays) < sum(value is not None for _, value in items):
        raise ValueError(f"{role} has several columns of the same name")
    if arrays and all(array.ndim == 0 for array in arrays.values()):
        raise ValueError(f"{role} must be an array or columns, and is a {type(data).__name__}")
    return arrays


def column_for(values: Any, predictions: Any) -> pa.Array:
    """Return `values`, such as weights, as a column for the rows of `predictions`."""
    _indexes([*_pandas_objects(predictions)[:1], values])  # This refuses another order of rows.
    array = _array(values).reshape(-1)
    return _objects(array) if array.dtype.kind == "O" else as_arrow(array)


def check_beside_labels(values: Any, predictions: Any, labels: Any, *, is_joined: bool) -> None:
    """Refuse a Series whose index goes against the labels', where the predictions have none.

    `is_joined` says that the labels are in another order than the predictions.
    """
    if _pandas_objects(predictions) or not (hasattr(values, "iloc") and hasattr(labels, "iloc")):
        return
    if not is_joined:
        _indexes([labels, values])
    elif values.index.equals(labels.index):
        raise ValueError(
            "a Series has the labels' index, but must be in the predictions' order, which differs; "
            "make it a column of either table, and give its name"
        )


def _pandas_objects(data: Any) -> list[Any]:
    columns = data.values() if isinstance(data, Mapping) else [data]
    return [column for column in columns if hasattr(column, "iloc")]


def _indexes(columns: list[Any]) -> list[tuple[str, Any]]:
    """Return the index of pandas objects as named columns, since it may be their only id."""
    indexes = [column.index for column in columns if hasattr(column, "iloc")]
    for other in indexes[1:]:
        if not other.equals(indexes[0]) and other.isin(indexes[0]).all():
            raise ValueError("the Series have their index in different orders; align them first")
    if not indexes or (index := indexes[0]).nlevels == 1:
        return [("index" if index.name is None else index.name, index) for index in indexes[:1]]
    levels = [(name, index.get_level_values(name)) for name in index.names if name is not None]
    # In brackets, as in "(0, 1)", such an id would pass for a list of scores.
    return [("index", [", ".join(map(str, parts)) for parts in index]), *levels]


def _array(value: Any) -> NDArray[Any]:
    """Return a list, tensor or other array as a NumPy array."""
    if np.ma.is_masked(value):
        raise ValueError("masked cells would be read as values; remove their rows")
    if hasattr(value, "requires_grad"):  # NumPy has neither gradients nor bfloat16.
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
    elif isinstance(value, list | tuple) and value and hasattr(value[0], "requires_grad"):
        value = list(map(_array, value))
    try:
        array = np.asarray(value)
    except ValueError:  # The lists differ in length, which is reported later with the row.
        array = np.fromiter(value, object)
    if array.dtype.kind == "O" and array.ndim > 1:
        return np.array(array.tolist())
    # NumPy takes JAX's bfloat16 for raw bytes, whose kind is "V".
    is_narrow_float = "float" in array.dtype.name and array.dtype.kind == "V"
    return array.astype(np.float32) if is_narrow_float else array


def find_axes(name: str, arrays: Arrays, labels: Arrays, axis: int | None) -> ArrayAxes:
    """Return which axes of the scores among `arrays` are rows, and which holds the classes.

    Unless the user gives the class `axis`, it is the one without which the scores have the labels'
    shape. If the last and the second both fit, the values decide, or else the user is asked.
    """
    # An archive may also hold images or weights.
    likely = [array for key, array in arrays.items() if is_score(key)] or list(arrays.values())
    scores = max(likely, key=lambda array: (array.ndim, array.size), default=np.empty(0))
    if not scores.size:
        raise NoRows(name)
    if scores.ndim < 2:
        return ArrayAxes((scores.size,), -1)
    if axis is not None and not -scores.ndim <= axis < scores.ndim:
        raise ValueError(f"{name} has the shape {scores.shape}, and so no axis {axis}")
    others = [array for key, array in arrays.items() if is_label(key)]
    shapes = {_squeezed(a.shape) for a in (list(labels.values()) or others or arrays.values())}
    if axis is None:
        fitting = [i for i in (-1, 1) if _squeezed(_without(scores.shape, i)) in shapes]
        if len(fitting) > 1 and scores.ndim > 2 and scores.shape[1] > 1:
            fitting = [i for i in fitting if _holds_classes(scores, i)]
            if len(fitting) != 1:
                raise QuestionError(
                    f"{name}: two axes of the shape {scores.shape} can hold the classes",
                    choice("for [batch, classes, ...], as in PyTorch", class_axis=1),
                    choice("for [batch, ..., classes]", class_axis=-1),
                )
        axis = fitting[0] if fitting else -1
    return ArrayAxes(_without(scores.shape, axis), axis)


def _without(shape: Shape, axis: int) -> Shape:
    return tuple(np.delete(shape, axis).tolist())


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _holds_classes(scores: NDArray[Any], axis: int) -> bool:
    """Whether the first items sum to 1 along an axis, or are padded along the whole of it."""
    head = scores[: 2**20 // scores[0].size + 1].astype(np.float64)
    with np.errstate(all="ignore"):
        missing = np.isnan(head)
        if missing.any():
            return np.array_equal(missing.any(axis), missing.all(axis))
        return any(np.allclose(x.sum(axis), 1, atol=0.02) for x in (head, np.exp(head)))


def array_table(name: str, arrays: Arrays, axes: ArrayAxes) -> Table:
    """Return a table of the arrays that fit `axes`. Another may name the classes, or is noted."""
    rows, axis = axes
    count = math.prod(rows)
    columns: Arrays = {}
    unfit: Arrays = {}
    for key, array in arrays.items():
        if array.ndim and (_squeezed(array.shape) == _squeezed(rows) or array.shape == (count,)):
            columns[key] = array.reshape(-1)
        elif array.ndim == len(rows) + 1 and _without(array.shape, axis) == rows:
            columns[key] = np.moveaxis(array, axis, -1).reshape(count, -1)
        else:
            unfit[key] = array
    for key, array in columns.items():
        if array.dtype.kind == "c":
            raise ValueError(f"{name}: {key!r} holds {array.dtype}, not real numbers")
    stored = [_objects(a.tolist()) if a.dtype.kind == "O" else a for a in columns.values()]

    def scan(positions: Mapping[int, bool], size: int) -> Iterator[Batch]:
        for start in range(0, count, size):
            yield {
                position: as_arrow(stored[position][start : start + size]) for position in positions
            }

    table = Table(name, list(columns), scan, count)
    for key, array in arrays.items():
        is_class_list = array.ndim == 1 and _CLASS_LIST_WORDS & set(words(key))
        if is_class_list and (key in unfit or not is_label(key)) and _name_classes(table, array):
            table.columns = [column for column in table.columns if column.name != key]
        elif key in unfit and array.ndim:
            table.notes.append(f"{name}: {key!r} of shape {array.shape} does not fit {rows} rows")
    return table


def _name_classes(table: Table, names: NDArray[Any]) -> bool:
    """Give class names, such as scikit-learn's `classes_`, to the scores. Say if they fit."""
    fitting = [c for c in table.columns if c.has_fractions and max(c.width, 2) == len(names)]
    if not fitting or len(set(classes := list(map(text_of, names.tolist())))) < len(names):
        return False
    table.columns = [replace(c, classes=classes) if c in fitting else c for c in table.columns]
    return True


def _objects(values: Sequence[Any] | NDArray[Any]) -> pa.Array:
    """Return Python objects as an Arrow array."""
    if hasattr(values[0], "requires_grad"):
        values = [_array(value).tolist() for value in values]
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # The column mixes several types.
        return pa.array(map(text_of, values))


def as_arrow(part: NDArray[Any] | pa.Array) -> pa.Array:
    """Return a vector as a column, or a matrix as a list column."""
    if isinstance(part, pa.Array):
        return part
    if part.dtype.kind not in "biuf":
        return pa.array(part.tolist())
    if part.dtype.kind == "b" and part.ndim == 1:
        return pa.array(part)
    # Arrow has no booleans of one byte, no long doubles and only the native byte order.
    kind = np.dtype(f"{part.dtype.kind.replace('b', 'u')}{min(part.itemsize, 8)}")
    # The buffer is wrapped by hand, because `pyarrow.array` would import pandas.
    buffer = pa.py_buffer(np.ascontiguousarray(part, kind))
    values = pa.Array.from_buffers(pa.from_numpy_dtype(kind), part.size, [None, buffer])
    return values if part.ndim == 1 else pa.FixedSizeListArray.from_arrays(values, part.shape[1])
