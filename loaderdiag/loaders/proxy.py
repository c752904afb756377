"""Standing in for the user's loader."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from torch.utils.data import DataLoader

from loaderdiag.loaders import facts

_Proxy = TypeVar("_Proxy", bound="LoaderProxy")


class LoaderProxy:
    """Forwards attributes to `__wrapped__`, for reading and for setting.

    A subclass keeps its own state in `__slots__`.
    """

    __slots__ = ("__weakref__", "__wrapped__", "_rewrap")
    __wrapped__: Any

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Frameworks shard a loader across ranks only if `isinstance` calls it a DataLoader."""
        return DataLoader if isinstance(self.__wrapped__, DataLoader) else type(self)

    def _allow_rebuilding(self, rewrap: Callable[[Any], "LoaderProxy"]) -> None:
        """Lightning inserts its sampler by calling `type(loader)` with the loader's attributes.

        So this proxy gets a class of its own, which builds the inner loader and wraps that.
        """
        inner, cls, self._rewrap = type(self.__wrapped__), type(self), rewrap
        if issubclass(inner, DataLoader):
            members = {
                "__slots__": (),
                "__module__": cls.__module__,
                "__new__": lambda _, *args, **kwargs: rewrap(inner(*args, **kwargs)),
                "__init__": property(lambda proxy: proxy.__wrapped__.__init__),
                "__dict__": property(lambda proxy: vars(proxy.__wrapped__)),
            }
            vars(object)["__class__"].__set__(self, type(cls.__name__, (cls,), members))

    def __getattr__(self, name: str) -> Any:
        if name.endswith("__") or hasattr(type(self), name):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __copy__(self) -> "LoaderProxy":
        return self._rewrap(copy.copy(self.__wrapped__))

    def __dir__(self) -> list[str]:
        return sorted({*dir(type(self)), *dir(self.__wrapped__)})

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __bool__(self) -> bool:
        loader = self.__wrapped__
        try:
            return bool(loader)
        except TypeError:  # a DataLoader over a stream has a `__len__` that raises
            return True

    def __repr__(self) -> str:
        return f"<loaderdiag.{type(self).__name__} of {type(self.__wrapped__).__name__}>"

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError

    def _release(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Stop our workers and free our memory, and close the loader if it can be closed."""
        self._release()
        if callable(close := getattr(self.__wrapped__, "close", None)):
            close()

    def __enter__(self: _Proxy) -> _Proxy:
        return self

    def __exit__(self, *exception: object) -> None:
        self._release()


class IteratorProxy(Iterator[Any]):
    """Stands in for the loader's own iterator, which some programs look into."""

    _feed: Any

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        if name in ("_feed", "_loader", "close", "send", "throw") or name.startswith("__"):
            raise AttributeError(name)
        return self._feed.attribute(name)

    def __len__(self) -> int:
        return facts.iterator_length(self._loader)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("A loader's iterator cannot be pickled or copied.")
