"""The user's own statistics: each is stored beside the profile, named by its source and options."""

import ast
import inspect
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module, util
from pathlib import Path
from typing import Any, cast

from geoalloc.allocation.profile import Profile, summarise
from geoalloc.config.measure import Measure
from geoalloc.system.errors import UserError, require
from geoalloc.system.store import file_digest, fingerprint, read_json, write_json

RECIPE = 1
FORMAT = 1


def statistic_files(settings: Measure, folder: Path) -> dict[str, Path]:
    """Where each statistic is, or will be, stored. None of the user's code is imported."""
    files = {}
    for name, entry in settings.statistics.items():
        module = entry["_target_"].rpartition(".")[0]
        require(
            _source_file(module),
            f"measure.statistics.{name}: found no module {module}. Run from the folder that holds "
            "it, or put that folder on PYTHONPATH.",
        )
        sources = {key: file_digest(path) for key, path in _sources(module).items()}
        key = fingerprint({"recipe": RECIPE, "entry": _as_text(entry), "sources": sources})
        files[name] = folder / f"statistic-{key}.json"
    return files


def load_statistic(settings: Measure, name: str) -> Callable[..., float]:
    """The function of (z, h), with its options bound."""
    options = dict(settings.statistics[name])
    target = options.pop("_target_")
    module, _, attribute = target.rpartition(".")
    try:
        function = getattr(import_module(module), attribute)
        inspect.signature(function).bind("z", "h", **options)
    except Exception as error:
        raise UserError(
            f"measure.statistics.{name}: cannot call {target}(z, h, **options) "
            f"({type(error).__name__}: {error})."
        ) from error
    return partial(function, **options)


def stored_files(folder: Path) -> dict[str, Path]:
    """The statistics in `folder`, by name. Versions of one name get their fingerprints added."""
    names = {
        path: read_json(path, format=FORMAT)["name"]
        for path in sorted(folder.glob("statistic-*.json"))
    }
    versions = Counter(names.values())
    return {
        name if versions[name] == 1 else path.stem.replace("statistic", name): path
        for path, name in names.items()
    }


def write_statistic(
    path: Path, settings: Measure, name: str, clouds: list[list[float]], ran: Mapping[str, Any]
) -> None:
    about = {"name": name, "entry": _as_text(settings.statistics[name]), "settings": ran}
    write_json(path, {**about, "clouds": clouds}, format=FORMAT)


def merged(profile: Profile, files: Mapping[str, Path]) -> Profile:
    """`profile` with each stored statistic as `work[name]["raw"]`."""
    if not files:
        return profile
    own = {name: {"raw": read_json(path, format=FORMAT)["clouds"]} for name, path in files.items()}
    clouds = profile["clouds"] | {"work": profile["clouds"]["work"] | own}
    return cast(Profile, {**profile, **summarise(clouds)})


def _as_text(entry: Mapping[str, Any]) -> dict[str, str]:
    """Our files hold no infinity, and an option may well be one."""
    return {key: repr(value) for key, value in entry.items()}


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
