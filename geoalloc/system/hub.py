"""Hugging Face revisions, resolved once and recorded, and the hub's errors in plain words."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Literal

from geoalloc.system.errors import UserError
from geoalloc.system.store import fingerprint, locked, read_json, slug, write_json

RepoKind = Literal["model", "dataset"]

_may_resolve = ContextVar("may_resolve", default=True)


class NotRecorded(Exception):
    """A revision was needed inside `recorded_only`, and `root` has none."""


@contextmanager
def recorded_only() -> Iterator[None]:
    """Look artefacts up without the network: `revision` raises `NotRecorded` on a miss."""
    token = _may_resolve.set(False)
    try:
        yield
    finally:
        _may_resolve.reset(token)


def revision(root: Path, repo: str, kind: RepoKind, wanted: str | None = None) -> str:
    """The commit that `wanted` (by default the main branch) named when `root` first asked."""
    key = fingerprint({"repo": repo, "kind": kind, "wanted": wanted})
    record = root / "revisions" / f"{slug(repo)}-{key}.json"
    if not record.exists():
        if not _may_resolve.get():
            raise NotRecorded(repo)
        with locked(root, f"revision-{key}"):
            if not record.exists():
                commit = _resolve(repo, kind, wanted)
                write_json(record, {"repo": repo, "kind": kind, "commit": commit}, format=1)
    return str(read_json(record, format=1)["commit"])


def _resolve(repo: str, kind: RepoKind, wanted: str | None) -> str:
    from huggingface_hub import HfApi, constants, try_to_load_from_cache

    with explained(repo, kind):
        if constants.HF_HUB_OFFLINE and kind == "model":
            cached = try_to_load_from_cache(repo, "config.json", revision=wanted)
            if isinstance(cached, str):
                return Path(cached).parent.name
        return str(HfApi().repo_info(repo, repo_type=kind, revision=wanted, timeout=30).sha)


@contextmanager
def explained(repo: str, kind: RepoKind) -> Iterator[None]:
    """Turn a failure to reach `repo` into a `UserError` that names the cause and the fix."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # transformers and datasets wrap the hub's errors in their own.
        cause: BaseException | None = error
        while cause is not None:
            if advice := _advice(cause, repo, kind):
                raise UserError(advice) from error
            cause = cause.__cause__ or cause.__context__
        raise


def _advice(error: BaseException, repo: str, kind: RepoKind) -> str | None:
    from huggingface_hub import errors

    instead = "reference.source=FOLDER" if kind == "model" else "data=files or data=sample"
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.HFValidationError):
        return f"{repo!r} is neither a path that exists nor a hub id such as owner/name."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"The {kind} {repo} has no such revision. Check its name on the hub."
    if isinstance(error, errors.GatedRepoError) or status == 403:
        return (
            f"The hub refuses the {kind} {repo}: it is gated or private. Accept its terms on "
            f"huggingface.co and run `hf auth login`, or use {instead}."
        )
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 404):
        return (
            f"Found no {kind} {repo}, on disk or on the hub. Check the name, and run "
            "`hf auth login` if it is private."
        )
    # The hub client has changed its HTTP library between releases; the class name has stayed.
    transport = any(base.__name__ == "TransportError" for base in type(error).__mro__)
    if transport or isinstance(error, ConnectionError | TimeoutError) or (status or 0) >= 429:
        return (
            f"Cannot reach the hub for the {kind} {repo} ({type(error).__name__}). Run "
            f"`geoalloc prepare` with the same settings where there is a network, or use {instead}."
        )
    return None
