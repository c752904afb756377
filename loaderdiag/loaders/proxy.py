"""Standing in for the user's loader."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader

_Proxy = TypeVar("_Proxy", bound="LoaderProxy")


class LoaderProxy:
    """Forwards attributes to `__wrapped__`, for reading and for setting.

    A subclass keeps its own state in `__slots__`.
    """

    __slots__ = ("__weakref__", "__wrapped__")
    __wrapped__: Any

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Frameworks shard a loader across ranks only if `isinstance` calls it a DataLoader."""
        return DataLoader if isinstance(self.__wrapped__, DataLoader) else type(self)

    def _allow_rebuilding(self, rewrap: Callable[[Any], "LoaderProxy"]) -> None:
        """Lightning inserts its sampler by calling `type(loader)` with the loader's attributes.

        So this proxy gets a class of its own, which builds the inner loader and wraps that.
        """
        inner, cls = type(self.__wrapped__), type(self)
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
    """Has the loader's length, as a DataLoader's iterator does."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True
