"""The kinds of container in a batch: how each is read, and how it is made anew."""

import copy
import dataclasses
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from loaderdiag.errors import ignoring

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})

_Items = Callable[[Any], Iterable[tuple[Any, Any]]]


class Mutable(NamedTuple):
    items: _Items
    clone: Callable[[Any], Any]
    assign: Callable[[Any, Any, Any], None]


class Immutable(NamedTuple):
    items: _Items
    # From the original and its new children.
    build: Callable[[Any, dict[Any, Any]], Any]


Kind = Mutable | Immutable


def is_scalars(node: Any) -> bool:
    """Whether it is a list such as token ids, which is not worth visiting number by number."""
    return (
        type(node) in (list, tuple)
        and len(node) > 4
        and type(node[0]) in _SCALARS
        and _SCALARS.issuperset(map(type, node))
    )


@lru_cache(maxsize=512)
def kind_of(cls: Any) -> Kind | None:
    if cls is dict:
        return Mutable(dict.items, dict.copy, operator.setitem)
    if cls is list:
        return Mutable(enumerate, list.copy, operator.setitem)
    if issubclass(cls, MutableMapping):
        return Mutable(cls.items, _clone_with_items, operator.setitem)
    if issubclass(cls, Mapping):
        return Immutable(cls.items, _build_mapping)
    if issubclass(cls, list | deque):
        return Mutable(enumerate, _clone_with_items, operator.setitem)
    if issubclass(cls, tuple) and cls is not torch.Size:
        return Immutable(enumerate, _build_tuple)
    is_batch_class = hasattr(cls, "pin_memory") and not hasattr(cls, "untyped_storage")
    if is_batch_class or dataclasses.is_dataclass(cls) or issubclass(cls, SimpleNamespace):
        return Mutable(_attributes, copy.copy, object.__setattr__)  # also for a frozen dataclass
    return None


@lru_cache(maxsize=512)
def is_custom_mapping(cls: Any) -> bool:
    """Reading, copying or filling one runs its own code, which may refuse, or write to a file."""
    return issubclass(cls, Mapping) and cls not in (dict, OrderedDict, defaultdict)


def _clone_with_items(node: Any) -> Any:
    clone = copy.copy(node)
    if getattr(node, "__dict__", None) is node:  # a dict whose items are also its attributes
        clone.__dict__ = clone
    elif not isinstance(node, dict | list) and not hasattr(type(node), "__copy__"):
        # A hand-written mapping keeps its items in an attribute, which the copy still shares.
        for name, value in _attributes(clone):
            if isinstance(value, dict | list):
                object.__setattr__(clone, name, copy.copy(value))
    return clone


def _build_mapping(node: Any, children: dict[Any, Any]) -> Any:
    with ignoring(Exception):
        built = type(node)(children)
        pairs = [(built[key], child) for key, child in children.items()]
        if all(type(got) is type(child) and got is not children for got, child in pairs):
            return built
    return _with_attributes_swapped(node, children)  # its constructor takes something else


def _with_attributes_swapped(node: Any, children: dict[Any, Any]) -> Any:
    old = {key: node[key] for key in children}
    new = {id(old[key]): child for key, child in children.items()}

    def swap(key: Any, value: Any) -> Any:
        if key in old and old[key] is value:
            return children[key]
        return new.get(id(value), value)

    clone = copy.copy(node)
    for name, value in _attributes(node):
        cls: type = type(value)
        kind = kind_of(cls)
        if kind is None or id(value) in new or value is node:
            swapped = swap(name, value)
        elif isinstance(kind, Immutable):
            swapped = kind.build(value, {key: swap(key, item) for key, item in kind.items(value)})
        else:
            swapped = kind.clone(value)
            for key, item in kind.items(value):
                kind.assign(swapped, key, swap(key, item))
        object.__setattr__(clone, name, swapped)
    return clone


def _build_tuple(node: Any, children: dict[Any, Any]) -> Any:
    try:
        clone = tuple.__new__(type(node), children.values())
    except TypeError:  # a structure defined in C, such as torch.return_types.max
        return type(node)(children.values())
    if hasattr(node, "__dict__"):
        vars(clone).update(vars(node))
    return clone


def _attributes(node: Any) -> list[tuple[str, Any]]:
    declared = [f.name for f in dataclasses.fields(node)] if dataclasses.is_dataclass(node) else []
    names = dict.fromkeys([*declared, *getattr(node, "__dict__", ())])
    return [(name, getattr(node, name)) for name in names if hasattr(node, name)]
