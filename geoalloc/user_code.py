"""A function that the user names as `module.function`. It counts by its source and options."""

import ast
import inspect
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module, util
from pathlib import Path
from typing import Any

from geoalloc.errors import UserError, require
from geoalloc.pinned import PinnedFile
from geoalloc.store import Settings, file_digest

_IMPORTED: dict[str, PinnedFile] = {}  # what each module was when this process imported it
_USED: set[str] = set()  # the packages that those modules import


@dataclass(frozen=True)
class UserFunction:
    key: str  # the setting that names it
    target: str
    options: Settings
    sources: dict[str, PinnedFile]  # by module: its own, and the user's others that it imports

    @property
    def identity(self) -> dict[str, dict[str, str]]:
        """The options are text, since our files hold no infinity and an option may be one."""
        entry = {"_target_": self.target, **self.options}
        return {
            "entry": {key: repr(value) for key, value in entry.items()},
            "sources": {module: file.digest for module, file in self.sources.items()},
        }

    def load(self, *arguments: str, by_name: Sequence[str] = ()) -> Callable[..., Any]:
        """The function with its options bound, once it is known to take these `arguments`."""
        try:
            function = self.imported()
            inspect.signature(function).bind(*arguments, **dict.fromkeys(by_name), **self.options)
        except TypeError as error:
            call = f"{self.target}({', '.join(arguments)}, **options)"
            raise UserError(f"{self.key}: cannot call {call} ({error}).") from error
        return partial(function, **self.options)

    def imported(self) -> Callable[..., Any]:
        return _imported(self.key, self.target, tuple(self.sources.items()))


def has_used_torch() -> bool:
    """Whether this process has run code of the user's that could change torch's settings."""
    return bool(_USED & {"torch", "lightning", "transformers"})


def check_target(key: str, entry: object) -> None:
    target = entry.get("_target_") if isinstance(entry, dict) else None
    require(
        isinstance(target, str) and re.fullmatch(r"\w+(\.\w+)+", target),
        f"{key} needs _target_: module.function.",
    )


def pin_function(key: str, entry: Settings) -> UserFunction:
    """`entry` holds `_target_` and the options. None of the user's code is imported."""
    options = dict(entry)
    target = options.pop("_target_")
    module = target.rpartition(".")[0]
    require(
        _source_file(module),
        f"{key}: found no module {module}. Run from the folder that holds it, or put that folder "
        "on PYTHONPATH.",
    )
    files = {name: PinnedFile(path, file_digest(path)) for name, path in _sources(module).items()}
    # Python will not import these again, whatever their files now say.
    files |= {
        name: _IMPORTED[name] for name in files.keys() & _IMPORTED.keys() & sys.modules.keys()
    }
    return UserFunction(key, target, options, files)


@cache  # once it is imported, a later edit cannot reach this process
def _imported(
    key: str, target: str, sources: tuple[tuple[str, PinnedFile], ...]
) -> Callable[..., Any]:
    module, _, attribute = target.rpartition(".")
    checks = [file.watch() for _, file in sources]
    _source_file(module)
    try:
        function = getattr(import_module(module), attribute)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise UserError(f"{key}: cannot import {target} ({cause}).") from error
    for check in checks:
        check()
    _IMPORTED.update(sources)
    for name, file in sources:
        if file.path.suffix == ".py":
            _USED.update(each.partition(".")[0] for each in _imports(name, file.path))
    require(callable(function), f"{key}: {target} is not a function.")
    return function


def _source_file(module: str) -> Path | None:
    # `python -m` searches the working folder, and the `geoalloc` command should do the same.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    # Given a dotted name, find_spec would import the packages above it.
    top, *rest = module.split(".")
    spec = util.find_spec(top) if top != "__main__" else None
    if spec is None:
        return None
    if not rest:
        return Path(spec.origin) if spec.origin and spec.has_location else None
    stems = [Path(folder, *rest) for folder in spec.submodule_search_locations or ()]
    files = (file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py")))
    return next((file for file in files if file.is_file()), None)


def _sources(target: str) -> dict[str, Path]:
    """The file of `target`, and those of the user's own modules that it imports, at any remove."""
    libraries = [Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]]
    found: dict[str, Path] = {}
    waiting = [target]
    while waiting:
        module = waiting.pop()
        path = None if module in found else _source_file(module)
        if path is None:
            continue
        installed = {"site-packages", "dist-packages"} & set(path.parts) or any(
            path.is_relative_to(library) for library in libraries
        )
        if module == target or not installed or module.split(".")[0] == target.split(".")[0]:
            found[module] = path
            if path.suffix == ".py":
                waiting += _imports(module, path)
    return found


def _imports(module: str, path: Path) -> Iterator[str]:
    """Every name that an import statement in the file could mean as a module."""
    try:
        tree = ast.parse(path.read_bytes(), path)
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}.") from error
    package = module.split(".") if path.name == "__init__.py" else module.split(".")[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else []
            if base := ".".join([*above, *filter(None, [node.module])]):
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
