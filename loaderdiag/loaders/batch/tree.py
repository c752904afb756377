"""A batch's containers, read once and without recursion, and rebuilt around other leaves."""

import contextlib
import gc
import graphlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch

from loaderdiag.errors import ignoring, warn
from loaderdiag.loaders.batch import containers, to_method
from loaderdiag.loaders.batch.containers import Immutable, Kind, Mutable

_Skip = frozenset[Hashable]

# A field is one of these, and an index into the list of them.
_LEAF = 0
_SKIPPED = 1
_CONTAINER = 2
_Field = tuple[int, int]


class _Container(NamedTuple):
    original: Any
    kind: Kind
    fields: dict[Any, _Field]


class BatchTree:
    """A container that occurs twice, or inside itself, is entered once and stays one object."""

    def __init__(self, batch: Any, skip: _Skip = frozenset()) -> None:
        # One for each field, in order. A list of scalars or a self-mover is one leaf.
        self.leaves: list[Any] = []
        # The values of the fields that `skip` names.
        self.skipped: list[Any] = []
        self._containers: list[_Container] = []
        self._index_by_id: dict[int, int] = {}
        self._children_first: list[int] = []
        self._has_repeats = False
        self._unread: list[tuple[int, Iterator[tuple[Any, Any]], _Skip]] = []
        self._root = self._add(batch, skip)
        # Positions match in the batch itself only.
        names = skip and frozenset(key for key in skip if not isinstance(key, int))
        while self._unread:
            self._read_innermost(names)

    @property
    def containers(self) -> list[Any]:
        return [container.original for container in self._containers]

    @property
    def left_alone(self) -> list[Any]:
        """The containers that `move` passes on as they are."""
        return [self._containers[index].original for index in self._with_nothing_to_move]

    def replace(self, convert: Callable[[Any], Any]) -> Any:
        """A copy of the batch with `convert(leaf)` for each leaf.

        A tensor is converted once for each field that holds it, anything else once.
        """
        return self._rebuild(convert, self.skipped, in_place=False, left_alone=set())

    def move(
        self,
        convert: Callable[[Any], Any],
        skipped: list[Any] | None = None,
        in_place: bool = False,
    ) -> Any:
        """As `replace`, and with `skipped` if given, but not in custom mappings with no tensor.

        With `in_place`, mutable containers are changed and not copied.
        """
        skipped = self.skipped if skipped is None else skipped
        return self._rebuild(convert, skipped, in_place, self._with_nothing_to_move)

    @cached_property
    def _with_nothing_to_move(self) -> set[int]:
        classes: list[type] = list(map(type, self.containers))
        custom = {index for index, cls in enumerate(classes) if containers.is_custom_mapping(cls)}
        if not custom:
            return custom
        holders = defaultdict(list)
        reached = []
        for index, container in enumerate(self._containers):
            for role, at in container.fields.values():
                if role == _CONTAINER:
                    holders[at].append(index)
                elif role == _LEAF and _can_move(type(self.leaves[at])):
                    reached.append(index)
        for index in reached:
            reached += holders.pop(index, [])
        return custom.difference(reached)

    def _rebuild(
        self,
        convert: Callable[[Any], Any],
        skipped: list[Any],
        in_place: bool,
        left_alone: set[int],
    ) -> Any:
        leaves = self._converted(convert)
        rebuilt = self.containers
        for index, (original, kind, _) in enumerate(self._containers):
            if isinstance(kind, Mutable) and not in_place and index not in left_alone:
                rebuilt[index] = kind.clone(original)
        old = self.leaves, self.skipped, self.containers
        new = leaves, skipped, rebuilt
        for index in self._building_order():
            if index in left_alone:
                continue
            original, kind, fields = self._containers[index]
            if isinstance(kind, Immutable):
                children = {key: new[role][at] for key, (role, at) in fields.items()}
                rebuilt[index] = kind.build(original, children)
                continue
            for key, (role, at) in fields.items():
                if not in_place or new[role][at] is not old[role][at]:
                    kind.assign(rebuilt[index], key, new[role][at])
        role, at = self._root
        return new[role][at]

    def _add(self, value: Any, skip: _Skip) -> _Field:
        if id(value) in self._index_by_id:
            self._has_repeats = True
            return _CONTAINER, self._index_by_id[id(value)]
        kind = _kind_to_enter(value, skip)
        items = None if kind is None else _items_of(value, kind)
        if kind is None or items is None:
            self.leaves.append(value)
            return _LEAF, len(self.leaves) - 1
        index = len(self._containers)
        self._index_by_id[id(value)] = index
        self._containers.append(_Container(value, kind, {}))
        self._unread.append((index, items, skip))
        return _CONTAINER, index

    def _read_innermost(self, names: _Skip) -> None:
        """Up to its end, or to a container inside it."""
        depth = len(self._unread)
        index, items, skip = self._unread[-1]
        original, _, fields = self._containers[index]
        for key, value in items:
            if skip and _is_named(original, key, skip):
                fields[key] = _SKIPPED, len(self.skipped)
                self.skipped.append(value)
                continue
            fields[key] = self._add(value, names)
            if len(self._unread) > depth:
                return
        self._unread.pop()
        self._children_first.append(index)

    def _converted(self, convert: Callable[[Any], Any]) -> list[Any]:
        by_id: dict[int, Any] = {}
        converted = []
        for leaf in self.leaves:
            if id(leaf) not in by_id or isinstance(leaf, torch.Tensor):
                by_id[id(leaf)] = convert(leaf)
            converted.append(by_id[id(leaf)])
        return converted

    def _building_order(self) -> list[int]:
        order = self._children_first
        if not self._has_repeats or not self._has_cycle():
            return order
        # A mutable container exists before it is filled, so a cycle is closed there, last.
        immutable = {i for i in order if isinstance(self._containers[i].kind, Immutable)}
        needs = {index: immutable.intersection(self._inside(index)) for index in immutable}
        with contextlib.suppress(graphlib.CycleError):  # a read-only mapping that holds itself
            first = list(graphlib.TopologicalSorter(needs).static_order())
            return first + [index for index in order if index not in immutable]
        return order

    def _has_cycle(self) -> bool:
        finished: set[int] = set()
        for index in self._children_first:
            if not finished.issuperset(self._inside(index)):
                return True
            finished.add(index)
        return False

    def _inside(self, index: int) -> list[int]:
        return [at for role, at in self._containers[index].fields.values() if role == _CONTAINER]


def held_tensors(batch: Any) -> Iterator[torch.Tensor]:
    """Unlike a `BatchTree`, it looks inside self-movers, and runs no mapping's own code."""
    unread = [batch]
    seen = set()
    while unread:
        node = unread.pop()
        cls: Any = type(node)
        if issubclass(cls, torch.Tensor):
            yield node
        elif id(node) not in seen and (containers.kind_of(cls) or _can_move(cls)):
            seen.add(id(node))
            if not containers.is_scalars(node):
                unread += gc.get_referents(node)


def _items_of(value: Any, kind: Kind) -> Iterator[tuple[Any, Any]] | None:
    """None for a mapping that cannot be read, such as a configuration with a missing value."""
    cls: type = type(value)
    if not containers.is_custom_mapping(cls):
        return iter(kind.items(value))
    with ignoring(Exception) as failure:
        return iter(list(kind.items(value)))
    if next(held_tensors(value), None) is not None:
        warn(f"The tensors in a {cls.__name__} are not moved: it is unreadable ({failure.reason}).")
    return None


def _can_move(cls: Any) -> bool:
    return to_method.device_argument(cls) is not None or issubclass(cls, torch.Tensor)


def _kind_to_enter(value: Any, skip: _Skip) -> Kind | None:
    cls: type = type(value)
    kind = containers.kind_of(cls)
    if kind is None or containers.is_scalars(value):
        return None
    if to_method.device_argument(cls) is None:
        return kind
    # Its own `.to()` would also move a field that must stay.
    if skip and any(_is_named(value, key, skip) for key, _ in kind.items(value)):
        return kind
    return None


def _is_named(node: Any, key: Any, skip: _Skip) -> bool:
    if key in skip:
        return True
    return isinstance(node, tuple) and hasattr(node, "_fields") and node._fields[key] in skip
