"""The leaves of a batch of any structure: what they are, and how each is moved."""

import copy
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from loaderdiag.errors import ignoring
from loaderdiag.loaders.batch import to_method
from loaderdiag.loaders.batch.tree import BatchTree, held_tensors

# Field names, which match at any depth, and positions, which match in the batch itself.
Fields = frozenset[Hashable]
NO_FIELDS: Fields = frozenset()

# The class of a flat batch, the keys of a flat dict, or None for a lone tensor.
Form = type | tuple[Any, ...] | None


def leaves(batch: Any, skip: Fields = NO_FIELDS) -> list[Any]:
    """All that is not a container, in order. A list of scalars or a self-mover is one leaf."""
    return BatchTree(batch, skip).leaves


def replace(batch: Any, convert: Callable[[Any], Any], skip: Fields = NO_FIELDS) -> Any:
    """A copy of `batch` with `convert(leaf)` for each of `leaves(batch, skip)`."""
    return BatchTree(batch, skip).replace(convert)


def flatten(
    batch: Any, accepts: Callable[[Any], bool] | None = None
) -> tuple[list[torch.Tensor], Form] | None:
    """The usual batch, one list, tuple or dict of bare tensors, taken apart without a walk."""
    cls = type(batch)
    form: Form = None
    if cls is list or cls is tuple:
        tensors = list(batch)
        form = cls
    elif cls is dict:
        tensors = list(batch.values())
        form = tuple(batch)
    else:
        tensors = [batch]
    return (tensors, form) if all(map(accepts or is_bare, tensors)) else None


def unflatten(tensors: list[torch.Tensor], form: Form) -> Any:
    if isinstance(form, tuple):
        return dict(zip(form, tensors, strict=True))
    return tensors[0] if form is None else form(tensors)


def moves_itself(leaf: Any) -> bool:
    """Whether `leaf` is not a tensor but has a `.to(device)`, which then decides what moves."""
    cls: type = type(leaf)
    takes_device = to_method.device_argument(cls) is not None
    return takes_device and not issubclass(cls, torch.Tensor | np.ndarray)


def is_on_host(batch: Any) -> bool:
    return all(tensor.is_cpu for tensor in held_tensors(batch))


def shared_storages(batch: Any) -> set[int]:
    """The address of each of its storages that is in memory shared between processes."""
    shared = (each for each in held_tensors(batch) if is_plain(each) and each.is_shared())
    return {tensor.untyped_storage().data_ptr() for tensor in shared}


def is_plain(leaf: Any) -> bool:
    """Whether `leaf` is a host tensor that its bytes, its layout and its class fully describe."""
    return is_dense(leaf) and leaf.is_cpu and not leaf.requires_grad


def is_bare(leaf: Any) -> bool:
    """Plain, and of no subclass."""
    return type(leaf) is torch.Tensor and is_plain(leaf)


def is_dense(leaf: Any) -> bool:
    """Whether `leaf` is a tensor with all its data in one storage."""
    cls: type = type(leaf)
    return (
        _is_plain_class(cls)
        and leaf.layout is torch.strided
        and not (leaf.is_nested or leaf.is_quantized)
    )


def as_class(tensor: torch.Tensor, cls: type[torch.Tensor], attributes: dict[str, Any]) -> Any:
    """Give a fresh tensor the class and attributes of the one it was copied from."""
    if cls is not torch.Tensor:
        tensor = tensor.as_subclass(cls)
        vars(tensor).update(attributes)
    return tensor


def as_bare(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as a bare tensor, so that no subclass has a say in how it is copied."""
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


def subclass_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {} if type(tensor) is torch.Tensor else vars(tensor)


def sole_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The device in a call of `Tensor.to` that asks for nothing else, or None."""
    asked = [*args, *(value for name, value in kwargs.items() if name != "non_blocking")]
    asked = [value for value in asked if value is not None and value is not False]
    return asked[0] if len(asked) == 1 and isinstance(asked[0], torch.device | str | int) else None


def move_leaf(leaf: Any, device: torch.device, in_place: bool = False) -> Any:
    """Move one leaf as the user's own code would. `in_place` is for one that nobody else holds."""
    if isinstance(leaf, torch.Tensor):
        return _call_to(leaf, device)
    if not moves_itself(leaf):
        return leaf
    if not in_place:
        # Many `.to()` methods work in place, and the original may belong to the dataset.
        with ignoring(TypeError, RecursionError):
            leaf = copy.copy(leaf)
    moved = _call_to(leaf, device)
    return leaf if moved is None else moved


def _call_to(leaf: Any, device: torch.device) -> Any:
    cls: type = type(leaf)
    argument = to_method.device_argument(cls)
    if argument == "positional":
        return leaf.to(device)
    if argument == "keyword":
        return leaf.to(device=device)
    return torch.Tensor.to(leaf, device)  # a tensor's own, which a subclass may have hidden


@lru_cache(maxsize=512, typed=True)  # a deferred tensor's class is equal to the real one
def _is_plain_class(cls: Any) -> bool:
    if not issubclass(cls, torch.Tensor) or issubclass(cls, torch.nn.Parameter):
        return False
    hooks = ("__torch_dispatch__", "__reduce_ex__", "__getstate__", "__slots__", "to")
    return all(getattr(cls, hook, None) is getattr(torch.Tensor, hook, None) for hook in hooks)
