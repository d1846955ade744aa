"""Hugging Face revisions, resolved once and recorded, and the hub's errors in plain words."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal

from geoalloc.errors import UserError
from geoalloc.store import T, fingerprint, locked, read_json, slug, write_json

log = logging.getLogger(__name__)

RepoKind = Literal["model", "dataset"]

_BUSY = (429, 500, 502, 503, 504)
_WAITS = (1, 2, 4, 8, 16)  # seconds before each retry, where the hub names no time
_PATIENCE_SECONDS = 900  # its rate limits last five minutes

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
        ask = HfApi().repo_info
        return str(patiently(lambda: ask(repo, repo_type=kind, revision=wanted, timeout=30)).sha)


def patiently(request: Callable[[], T], outage: int = 0) -> T:
    """Repeat `request` while the hub is busy, or is out of reach for up to `outage` seconds."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for usual in (*_WAITS, *[30] * (outage // 30)):
        try:
            return request()
        except Exception as error:
            busy: Any = next((each for each in _causes(error) if _status(each) in _BUSY), None)
            offline = "OfflineModeIsEnabled" in repr(error)  # datasets keeps only the name
            if offline or not (busy or (outage and any(map(_is_unreachable, _causes(error))))):
                raise
            wait = (busy and _wait_asked(busy.response.headers)) or usual
            if time.monotonic() + wait > deadline:
                raise
            cause = f"answered {_status(busy)}" if busy else "is out of reach"
            log.info("The hub %s. Trying again in %d s.", cause, wait)
            time.sleep(wait)
    return request()


def _is_unreachable(error: BaseException) -> bool:
    # The hub client has changed its HTTP library between releases; the class name has stayed.
    transport = any(base.__name__ == "TransportError" for base in type(error).__mro__)
    return transport or isinstance(error, ConnectionError | TimeoutError)


def _wait_asked(headers: Any) -> int | None:
    from huggingface_hub.utils import parse_ratelimit_headers

    if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        return limit.reset_in_seconds + 1
    after = headers.get("Retry-After", "")
    return int(after) if after.isdigit() else None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """transformers and datasets wrap the hub's errors in their own."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


@contextmanager
def explained(repo: str, kind: RepoKind) -> Iterator[None]:
    """Turn a failure to reach `repo` into a `UserError` that names the cause and the fix."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # A wrapper may say "cannot connect" of an answer, so an answer comes first.
        for cause in sorted(_causes(error), key=lambda each: _status(each) is None):
            if advice := _advice(cause, repo, kind):
                raise UserError(advice) from error
        raise


def _advice(error: BaseException, repo: str, kind: RepoKind) -> str | None:
    from huggingface_hub import errors

    instead = "a local folder" if kind == "model" else "data=files or data=sample"
    page = f"https://huggingface.co/{'datasets/' * (kind == 'dataset')}{repo}"
    status = _status(error)
    if isinstance(error, errors.HFValidationError):
        return f"{repo!r} is neither a path that exists nor a hub id such as owner/name."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"The {kind} {repo} has no such revision. Check its name on the hub."
    if status == 401 and "Invalid credentials" in str(error):
        return (
            f"The hub rejects your token, so the {kind} {repo} cannot be read. Run "
            "`hf auth login` again, or correct HF_TOKEN."
        )
    if "is a gated dataset" in str(error):  # datasets keeps nothing of the answer but its words
        status = 401 if "authenticated" in str(error) else 403
    if isinstance(error, errors.GatedRepoError) or status == 403 or "is a gated" in str(error):
        lacking = "you are not logged in" if status == 401 else "your account or token lacks access"
        return (
            f"The hub refuses the {kind} {repo}: it is gated or private, and {lacking}. Accept "
            f"its licence at {page} and run `hf auth login`, or use {instead}."
        )
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 404):
        return (
            f"Found no {kind} {repo}, on disk or on the hub. Check the name, and run "
            "`hf auth login` if it is private."
        )
    if status == 429:
        return (
            f"The hub's rate limit (HTTP 429) still holds back the {kind} {repo}. Run the command "
            "again later: finished downloads are kept. `hf auth login` raises the limit."
        )
    if status and status >= 500:
        return f"The hub fails with HTTP {status} for the {kind} {repo}. Try again later."
    if "LocalEntryNotFoundError" in str(error):  # datasets again
        return f"The hub is busy or out of reach, and did not send the {kind} {repo}. Try again."
    if _is_unreachable(error):
        why = type(error).__name__
        why = "HF_HUB_OFFLINE is set" if isinstance(error, errors.OfflineModeIsEnabled) else why
        return (
            f"Cannot reach the hub for the {kind} {repo} ({why}). Run "
            f"`geoalloc prepare` with the same settings where there is a network, or use {instead}."
        )
    return None
