"""Records as JSON values, and back again with every type checked."""

import dataclasses
import inspect
import types
from collections import Counter
from functools import cache
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from loaderdiag.trace.tables import Table

_MAX_NUMBER = 2**63
_MAX_TEXT = 10_000


@cache
def fields_of(kind: Any) -> dict[str, Any]:
    """Those of a dataclass or named tuple that are not tables."""
    return {name: hint for name, hint in get_type_hints(kind).items() if hint != Table}


def to_plain(value: object) -> object:
    """A dict becomes a list of pairs, since its keys need not be text."""
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        return {name: to_plain(getattr(value, name)) for name in fields_of(type(value))}  # type: ignore[arg-type]
    if isinstance(value, dict | list | tuple):
        return [to_plain(item) for item in (value.items() if isinstance(value, dict) else value)]
    return value[:_MAX_TEXT] if isinstance(value, str) else value


def from_plain(kind: Any, value: Any) -> Any:
    """Raises ValueError unless `value` has the form of `kind`.

    Fields come and go between releases: unknown ones are skipped, and absent ones get defaults.
    """
    origin = get_origin(kind)
    args = get_args(kind)
    if origin in (Union, types.UnionType):
        # A union is one type and perhaps None, or else of scalars.
        return from_plain(type(value) if type(value) in args else args[0], value)
    if value is None and kind is types.NoneType:
        return None
    if origin is Literal and value in args:
        return value
    if origin is Counter:
        return Counter(from_plain(dict[str, int], value))
    if isinstance(value, list):
        if origin is dict:
            return dict(from_plain(tuple[args], pair) for pair in value)  # type: ignore[valid-type]
        if origin is list or (origin is tuple and args[-1] is ...):
            return origin(from_plain(args[0], item) for item in value)
        if origin is tuple and len(args) == len(value):
            return tuple(map(from_plain, args, value))
    elif isinstance(value, dict):
        if origin is dict:
            return from_plain(kind, [list(pair) for pair in value.items()])
        if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
            return _record(kind, value)
    elif type(value) is kind or (kind is float and isinstance(value, float)):
        if len(value) <= _MAX_TEXT if kind is str else abs(value) < _MAX_NUMBER:  # NaN is not
            return value
        raise ValueError("a text is too long" if kind is str else f"{value!s:.20} is out of range")
    elif (kind, type(value)) == (float, int):
        return from_plain(int, value)
    expected = getattr(kind, "__name__", kind)
    raise ValueError(f"a value of type {type(value).__name__} stands where {expected} should")


def _record(kind: Any, value: dict[str, Any]) -> Any:
    hints = fields_of(kind)
    fields = {name: from_plain(hints[name], value[name]) for name in hints if name in value}
    try:
        return kind(**fields)
    except TypeError:
        parameters = inspect.signature(kind).parameters.values()
        missing = [p.name for p in parameters if p.default is p.empty and p.name not in fields]
        raise ValueError(f"a {kind.__name__} lacks {', '.join(missing)}") from None
