"""State that a model keeps outside its modules, such as a global list of auxiliary losses."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

# The members of a longer list or dict are data, and are not searched.
_LONGEST_SEARCHED = 1024


class OutsideState:
    """What the user's own code can reach by name, from the `forward` of any of `modules`.

    Nothing else is held, since another thread, such as a data loader's, may be changing it.
    """

    def __init__(self, modules: Iterable[Any]) -> None:
        self._names = {"forward", "__call__"}
        self._owners: list[Any] = []  # objects, classes, Python modules, and dicts of globals
        self._seen: dict[int, Any] = {}
        for module in modules:
            self._visit(module)
        self._bound: list[tuple[Any, str, Any]] = []
        known = 0
        while known != (known := len(self._seen)):
            self._bound = [
                (owner, name, _space(owner)[name])
                for owner in self._owners
                for name in self._names & _space(owner).keys()
            ]
            for _, _, value in self._bound:
                self._visit(value)

    @property
    def values(self) -> list[Any]:
        return [*self._seen.values()]

    def rebind(self) -> None:
        """Give each name the value that it had."""
        for owner, name, value in self._bound:
            if _space(owner).get(name) is value:
                continue
            if isinstance(owner, type):
                setattr(owner, name, value)
            else:
                _space(owner)[name] = value

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        for each in self._held_by(value):
            self._visit(each)

    def _held_by(self, value: Any) -> Iterator[Any]:
        if isinstance(value, dict | list | tuple):
            if len(value) <= _LONGEST_SEARCHED:
                yield from [*(value.values() if isinstance(value, dict) else value)]
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, classmethod | staticmethod):
            yield value.__func__
        elif isinstance(value, FunctionType):
            yield getattr(value, "__wrapped__", None)
            if _is_users(value.__globals__.get("__name__")):
                self._names.update(_names_in(value.__code__))
                if not any(owner is value.__globals__ for owner in self._owners):
                    self._owners.append(value.__globals__)
                for cell in value.__closure__ or ():
                    with suppress(ValueError):  # it is still empty
                        yield cell.cell_contents
        elif isinstance(value, ModuleType):
            if _is_users(value.__name__):
                self._owners.append(value)
        elif isinstance(value, type):
            if _is_users(value.__module__):
                self._owners.append(value)
                yield from value.__bases__
        elif isinstance(value, SimpleNamespace) or _is_users(type(value).__module__):
            if hasattr(value, "__dict__"):
                self._owners.append(value)
            yield type(value)


def _space(owner: Any) -> Any:
    return owner if isinstance(owner, dict) else vars(owner)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _is_users(module: str | None) -> bool:
    """Whether it is neither Python's, nor geoalloc's, nor an installed library's."""
    package = str(module).partition(".")[0]
    if package in ("geoalloc", "torch", "transformers") or package in sys.stdlib_module_names:
        return False
    return "-packages" not in str(getattr(sys.modules.get(str(module)), "__file__", ""))
