"""Write an export whole or not at all, and never over something else."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from geoalloc.errors import UserError
from geoalloc.store import partial_of

_IN_USE = (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR)
_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{6}-\d+-[0-9a-f]{4}\.partial")  # as `partial_of` names it


@contextmanager
def staged(target: Path, *, folder: bool) -> Iterator[Path]:
    """Yield a path to fill, which then becomes `target`. A folder may replace an empty one."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # `partial_of` clears what killed writers left for one name. They may have chosen any.
    for left in target.parent.glob(".*.partial"):
        if named := _PARTIAL.fullmatch(left.name):
            partial_of(target.with_name(named[1]))
    partial = partial_of(target)
    try:
        (partial.mkdir if folder else partial.touch)()
        yield partial
        for file in partial.iterdir() if folder else [partial]:
            with file.open("rb") as written:
                os.fsync(written.fileno())
        _publish(partial, target)
    except OSError as error:
        # A failed write() names no file, and the temporary name would mean nothing to a user.
        names = f"{error.filename} {error.filename2}"
        if error.errno is not None and (error.filename is None or partial.name in names):
            raise OSError(error.errno, error.strerror, str(target)) from error
        raise
    finally:
        if partial.exists():
            shutil.rmtree(partial) if folder else partial.unlink()


def _publish(partial: Path, target: Path) -> None:
    try:
        if partial.is_dir():
            partial.rename(target)  # it replaces nothing but an empty folder
        else:
            _add_file(partial, target)
    except OSError as error:
        if error.errno not in _IN_USE:
            raise
        raise UserError(
            f"{target} is not empty any more: something else wrote it meanwhile. It is left as it "
            "is, so choose another name."
        ) from error


def _add_file(partial: Path, target: Path) -> None:
    try:
        target.hardlink_to(partial)  # unlike a rename, it fails if the name is taken
    except OSError:
        # Either it is taken, or the file system has no hard links, as on exFAT or in a bucket.
        target.touch(exist_ok=False)
        partial.replace(target)
