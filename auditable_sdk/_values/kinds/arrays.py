"""numpy's and pandas' values. Their plain numbers, texts and timestamps count as the built-in ones."""

import sys
from typing import Any

from ..unavailable import required
from .base import Copier, Kind, by_name, extends


class Array(Kind):
    tag = "array"

    def matches(self, cls: type) -> bool:
        return extends(cls, "numpy", "ndarray", "datetime64", "complex64", "void")

    def dump(self, value: Any) -> Any:
        if value.dtype.names:
            return {name: value[name] for name in value.dtype.names}
        if value.dtype.kind in "Mm":  # `tolist` would give some units as bare numbers
            value = value.astype(str if value.dtype.kind == "M" else "int64")
        return value.tolist()

    def notes(self, value: Any) -> list[Any]:
        return [value.dtype.str, list(value.shape)]

    def size(self, value: Any) -> int:
        return int(value.size)

    def compared(self, value: Any, contents: bool) -> tuple[str, Any]:
        numpy = sys.modules["numpy"]
        if type(value) is numpy.ndarray and value.dtype.kind in "biuf" and value.itemsize <= 8:
            # Far quicker than number by number. All NaNs are one, and so are both zeros.
            same = value.copy()
            if value.dtype.kind == "f":
                same[value == 0], same[value != value] = 0, numpy.nan
            data = same.tobytes()
        else:
            data = self.dump(value)
        return f"array {type(value).__qualname__}", [*self.notes(value), data]

    def required(self, value: Any) -> Any:
        return self.dump(value) if value.dtype.hasobject else None

    def copy(self, value: Any, copier: Copier) -> Any:
        twin = copier.note(value, value.copy())
        if value.dtype.kind == "O":
            for place in sys.modules["numpy"].ndindex(value.shape):
                twin[place] = copier(value[place])
        return twin

    def load(self, cls: Any, data: Any, /, *notes: Any) -> Any:
        numpy, (dtype, shape) = sys.modules["numpy"], notes
        if (cls is not numpy.ndarray and not issubclass(cls, numpy.generic)) or dtype[1] not in "biufcmMOSU":
            return data  # masks and records
        array = numpy.empty(shape, dtype)
        for place in numpy.ndindex(*shape):
            item = data
            for index in place:
                item = item[index]
            array[place] = item if dtype[1] == "O" else required(item)
        return array if cls is numpy.ndarray else array[()]


class Pandas(Kind):
    tag = "pandas"

    def matches(self, cls: type) -> bool:
        if "pandas" not in sys.modules:
            return False
        return (
            extends(cls, "pandas", "DataFrame", "Series", "Index", "Period", "Interval")
            or extends(cls, "pandas.api.extensions", "ExtensionArray")
            or _missing(cls) is not None
        )

    def dump(self, value: Any) -> Any:
        pandas = sys.modules["pandas"]
        if isinstance(value, pandas.DataFrame):
            columns = [column for _, column in value.items()]
            return {
                "data": by_name(value.columns, [column.tolist() for column in columns]),
                "dtypes": [{"dtype": str(column.dtype)} for column in columns],
                "columns": value.columns,
                "index": value.index,
            }
        if isinstance(value, pandas.Series):
            # Redaction goes by names, and a frame's row has them in its index.
            named = value.index.inferred_type == "string"
            data = by_name(value.index, value.tolist()) if named else value.tolist()
            return {"values": data, "dtype": str(value.dtype), "index": value.index, "name": value.name}
        if isinstance(value, pandas.Index):
            return {"values": value.tolist(), "dtype": str(value.dtype), "names": list(value.names)}
        if isinstance(value, pandas.Period):
            return {"value": str(value.start_time), "freq": value.freqstr}
        if isinstance(value, pandas.Interval):
            return {"left": value.left, "right": value.right, "closed": value.closed}
        return None if _missing(type(value)) is not None else {"values": value.tolist(), "dtype": str(value.dtype)}

    def size(self, value: Any) -> int:
        return int(getattr(value, "size", 0))

    def compared(self, value: Any, contents: bool) -> tuple[str, Any]:
        """Every class of index counts as one, since a range of numbers comes back as those numbers."""
        is_index = isinstance(value, sys.modules["pandas"].Index)
        return f"pandas {'Index' if is_index else type(value).__qualname__}", [self.dump(value)]

    def copy(self, value: Any, copier: Copier) -> Any:
        return value.copy() if hasattr(value, "copy") else value

    def load(self, cls: Any, data: Any, /, *notes: Any) -> Any:
        pandas = sys.modules["pandas"]
        if issubclass(cls, pandas.DataFrame):
            columns = zip(data["data"].values(), data["dtypes"], strict=True)
            arrays = {place: _column(items, **dtype) for place, (items, dtype) in enumerate(columns)}
            frame = pandas.DataFrame(arrays, index=range(len(data["index"])))
            return frame.set_axis(data["columns"], axis=1).set_axis(data["index"])
        if issubclass(cls, pandas.Period | pandas.Interval):
            return cls(**data)
        if (missing := _missing(cls)) is not None:
            return missing
        if issubclass(cls, pandas.MultiIndex):
            return cls.from_tuples(data["values"], names=data["names"])
        items = data["values"]
        column = _column(items.values() if isinstance(items, dict) else items, data["dtype"])
        if issubclass(cls, pandas.Index):
            return pandas.Index(column, name=data["names"][0], dtype=column.dtype, tupleize_cols=False)
        if issubclass(cls, pandas.Series):
            column.index, column.name = data["index"], data["name"]
            return column
        return column.array


def _missing(cls: type) -> Any:
    scope = vars(sys.modules["pandas"])
    return next((scope[name] for name in ("NA", "NaT") if name in scope and cls is type(scope[name])), None)


def _column(items: Any, dtype: str) -> Any:
    """One lost item loses the column, since pandas would take its stand-in for a gap or a text."""
    return sys.modules["pandas"].Series([required(item) for item in required(items)], dtype=dtype)
