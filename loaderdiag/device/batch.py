"""Walking a batch of any structure, and rebuilding it with its own types."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch

from loaderdiag.errors import ignoring

# Field names, which match at any depth, and positions, which match in the batch itself.
Fields = frozenset[Hashable]
NO_FIELDS: Fields = frozenset()

# The class of a flat batch, the keys of a flat dict, or None for a lone tensor.
Form = type | tuple[Any, ...] | None

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})

_T = TypeVar("_T")
_Items = Callable[[Any], Iterable[tuple[Any, Any]]]
_Rebuild = Callable[[Any, dict[Any, Any]], Any]


def _by_class(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    return lru_cache(maxsize=512)(function)


def leaves(batch: Any, skip: Fields = NO_FIELDS) -> list[Any]:
    """All that is not a container, in order. A list of scalars or a self-mover is one leaf."""
    found: list[Any] = []
    _collect(batch, skip, found, [])
    return found


def skipped(batch: Any, skip: Fields) -> list[Any]:
    """The values of the fields that `skip` names."""
    passed: list[Any] = []
    _collect(batch, skip, [], passed)
    return passed


def _collect(node: Any, skip: Fields, found: list[Any], passed: list[Any]) -> None:
    container = _container(node, skip)
    if container is None:
        found.append(node)
        return
    deeper = _names(skip)
    for key, child in container[0](node):
        if skip and _is_named(node, key, skip):
            passed.append(child)
        else:
            _collect(child, deeper, found, passed)


def replace(
    batch: Any,
    convert: Callable[[Any], Any],
    skip: Fields = NO_FIELDS,
    convert_skipped: Callable[[Any], Any] = lambda field: field,
) -> Any:
    """A copy of `batch` with `convert(leaf)` for each of `leaves(batch, skip)`."""
    container = _container(batch, skip)
    if container is None:
        return convert(batch)
    items, rebuild = container
    deeper = _names(skip)
    children = {
        key: convert_skipped(child)
        if skip and _is_named(batch, key, skip)
        else replace(child, convert, deeper, convert_skipped)
        for key, child in items(batch)
    }
    return rebuild(batch, children)


def flatten(batch: Any) -> tuple[list[torch.Tensor], Form] | None:
    """The usual batch, one list, tuple or dict of bare tensors, taken apart without a walk."""
    cls = type(batch)
    form: Form
    if cls is list or cls is tuple:
        tensors, form = list(batch), cls
    elif cls is dict:
        tensors, form = list(batch.values()), tuple(batch)
    else:
        tensors, form = [batch], None
    return (tensors, form) if all(map(is_bare, tensors)) else None


def unflatten(tensors: list[torch.Tensor], form: Form) -> Any:
    if isinstance(form, tuple):
        return dict(zip(form, tensors, strict=True))
    return tensors[0] if form is None else form(tensors)


def moves_itself(leaf: Any) -> bool:
    """Whether `leaf` is not a tensor but has a `.to()`, which then decides what moves."""
    return _has_own_to(type(leaf))


def is_plain(leaf: Any) -> bool:
    """Whether `leaf` is a host tensor that its bytes, its layout and its class fully describe."""
    return is_dense(leaf) and leaf.is_cpu and not leaf.requires_grad


def is_scalars(node: Any) -> bool:
    """Whether it is a list such as token ids, which is not worth visiting number by number."""
    return (
        type(node) in (list, tuple)
        and len(node) > 4
        and type(node[0]) in _SCALARS
        and _SCALARS.issuperset(map(type, node))
    )


def is_bare(leaf: Any) -> bool:
    """Plain, and of no subclass."""
    return type(leaf) is torch.Tensor and is_plain(leaf)


def is_dense(leaf: Any) -> bool:
    """Whether `leaf` is a tensor with all its data in one storage."""
    return (
        _is_plain_class(type(leaf))
        and leaf.layout is torch.strided
        and not (leaf.is_nested or leaf.is_quantized)
    )


def dress(tensor: torch.Tensor, cls: type[torch.Tensor], attributes: dict[str, Any]) -> Any:
    """Give a fresh tensor the class and attributes of the one it was copied from."""
    if cls is not torch.Tensor:
        tensor = tensor.as_subclass(cls)
        vars(tensor).update(attributes)
    return tensor


def undress(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as a bare tensor, so that no subclass has a say in how it is copied."""
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


def subclass_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {} if type(tensor) is torch.Tensor else vars(tensor)


def sole_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The device in a call of `Tensor.to` that asks for nothing else, or None."""
    asked = [*args, *(value for name, value in kwargs.items() if name != "non_blocking")]
    asked = [value for value in asked if value is not None and value is not False]
    return asked[0] if len(asked) == 1 and isinstance(asked[0], torch.device | str | int) else None


def move_leaf(leaf: Any, device: torch.device) -> Any:
    """Move one leaf as the user's own code would."""
    if isinstance(leaf, torch.Tensor):
        return leaf.to(device)
    if not moves_itself(leaf):
        return leaf
    # Many `.to()` methods work in place, and the original may belong to the dataset.
    with ignoring(TypeError, RecursionError):
        leaf = copy.copy(leaf)
    moved = leaf.to(device)
    return leaf if moved is None else moved


def _names(skip: Fields) -> Fields:
    return skip and frozenset(key for key in skip if not isinstance(key, int))


def _is_named(node: Any, key: Any, skip: Fields) -> bool:
    if key in skip:
        return True
    return isinstance(node, tuple) and hasattr(node, "_fields") and node._fields[key] in skip


def _container(node: Any, skip: Fields) -> tuple[_Items, _Rebuild] | None:
    cls: type = type(node)
    if is_scalars(node):
        return None
    container = _container_for(cls)
    if container is None or not _has_own_to(cls):
        return container
    # Its own `.to()` would also move a field that must stay.
    opened = skip and any(_is_named(node, key, skip) for key, _ in container[0](node))
    return container if opened else None


@_by_class
def _has_own_to(cls: Any) -> bool:
    return callable(getattr(cls, "to", None)) and not issubclass(cls, torch.Tensor | np.ndarray)


@_by_class
def _is_plain_class(cls: Any) -> bool:
    if not issubclass(cls, torch.Tensor) or issubclass(cls, torch.nn.Parameter):
        return False
    hooks = ("__torch_dispatch__", "__reduce_ex__", "__getstate__", "__slots__", "to")
    return all(getattr(cls, hook, None) is getattr(torch.Tensor, hook, None) for hook in hooks)


@_by_class
def _container_for(cls: Any) -> tuple[_Items, _Rebuild] | None:
    if cls is dict:
        return dict.items, lambda _, children: children
    if cls in (list, tuple):
        return enumerate, lambda _, children: cls(children.values())
    if issubclass(cls, Mapping):
        mutable = issubclass(cls, MutableMapping)
        return cls.items, _rebuild_by_item if mutable else _rebuild_read_only
    if issubclass(cls, list | deque):
        return enumerate, _rebuild_by_item
    if issubclass(cls, tuple) and cls is not torch.Size:
        return enumerate, _rebuild_tuple
    is_batch_class = hasattr(cls, "pin_memory") and not hasattr(cls, "untyped_storage")
    if is_batch_class or dataclasses.is_dataclass(cls) or issubclass(cls, SimpleNamespace):
        return _attributes, _rebuild_by_attribute
    return None


def _rebuild_by_item(node: Any, children: dict[Any, Any]) -> Any:
    clone = copy.copy(node)
    if getattr(node, "__dict__", None) is node:  # a dict whose items are also its attributes
        clone.__dict__ = clone
    elif not isinstance(node, dict | list) and not hasattr(type(node), "__copy__"):
        # A hand-written mapping keeps its items in an attribute, which the copy still shares.
        for name, value in _attributes(clone):
            if isinstance(value, dict | list):
                object.__setattr__(clone, name, copy.copy(value))
    for key, child in children.items():
        clone[key] = child
    return clone


def _rebuild_read_only(node: Any, children: dict[Any, Any]) -> Any:
    try:
        return type(node)(children)
    except TypeError:  # it has a constructor of its own, so its attributes are changed in a copy
        new = {id(node[key]): child for key, child in children.items()}
        attributes = replace(dict(_attributes(node)), lambda leaf: new.get(id(leaf), leaf))
        return _rebuild_by_attribute(node, attributes)


def _rebuild_tuple(node: Any, children: dict[Any, Any]) -> Any:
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


def _rebuild_by_attribute(node: Any, children: dict[Any, Any]) -> Any:
    clone = copy.copy(node)
    for name, child in children.items():
        object.__setattr__(clone, name, child)  # also for a frozen dataclass
    return clone
