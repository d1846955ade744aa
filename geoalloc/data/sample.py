"""`data=sample`: the running Python's own documentation and standard library."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

from geoalloc.data.documents import Part, Source
from geoalloc.data.files import file_part, while_unchanged
from geoalloc.data.readers import TEXT, read_records, rule_of
from geoalloc.data.settings import Data
from geoalloc.errors import require
from geoalloc.pinned import pin

_TESTS = {"test", "tests", "idle_test", "__pycache__"}
_TABLES = {"encodings", "pydoc_data", "entities.py", "_casefix.py", "stringprep.py"}


def sample_source(data: Data, root: Path) -> Source:
    library = Path(sysconfig.get_path("stdlib"))
    topics = library / "pydoc_data" / "topics.py"
    require(
        topics.is_file(), f"data=sample needs {topics}. Install all of Python, or use data=files."
    )
    pinned = pin(root, [topics, *_modules(library)])
    first, *modules = pinned.files
    parts = [Part(str(topics), rule_of(TEXT, data), lambda: while_unchanged(_topics(data), first))]
    parts += [file_part(module, data) for module in modules]
    return Source("sample", pinned.identity([TEXT] * len(parts)), lambda: parts)


def _modules(library: Path) -> list[Path]:
    found = []
    for folder, subfolders, files in os.walk(library):
        for names in (subfolders, files):
            names[:] = set(names) - _TESTS - _TABLES
            if folder == str(library):
                names[:] = [n for n in names if n.removesuffix(".py") in sys.stdlib_module_names]
        found += [Path(folder, name) for name in files if name.endswith(".py")]
    return [path for path in sorted(found, key=str) if path.stat().st_size]


def _topics(data: Data) -> Iterator[str]:
    from pydoc_data.topics import topics

    texts = sorted({text.strip() for text in topics.values()})
    for text in texts:
        # A section that is also part of a chapter would be cut differently, and leak across sides.
        if not any(text in other for other in texts if other != text):
            yield from read_records(BytesIO(text.encode()), "pydoc topics", TEXT, data)
