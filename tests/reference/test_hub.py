"""The hub's real client, against a loopback server that refuses as the hub does."""

import gzip
import math
import random
import socket
import threading
import zipfile
from types import SimpleNamespace

import pyarrow
import pytest
from huggingface_hub import constants
from pyarrow import parquet

from geoalloc.errors import UserError
from geoalloc.hub import revision
from tests.data.corpora import read_all, write_jsonl
from tests.data.loopback_hub import HANG_UP
from tests.reference.checkpoints import assert_loads_as
from tests.references import tiny_model
from tests.resolved import ensure_profile, ensure_tokens, probe_documents, reference_of

LIMITED = {"RateLimit": '"api";r=0;t=120', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'}


@pytest.fixture
def waits(monkeypatch):
    waited = []
    clock = SimpleNamespace(sleep=waited.append, monotonic=lambda: sum(waited))
    monkeypatch.setattr("geoalloc.hub.time", clock)
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
    return waited


@pytest.fixture(params=["model", "tokenizer", "dataset"])
def use(request, hub, folder, configure):
    """Something that needs owner/name from the hub, and the address of its page."""
    if request.param == "model":
        return lambda: assert_loads_as(configure("owner/name"), tiny_model()), "owner/name"
    if request.param == "tokenizer":
        config = configure(
            folder,
            "size=tiny",
            "data.validation_share=0.2",
            "size.tokenizer=owner/name",
            "train.steps=1",
        )
        return lambda: ensure_tokens(config), "owner/name"
    config = request.getfixturevalue("streamed")
    return lambda: probe_documents(config), "datasets/owner/name"


@pytest.fixture
def streamed(hub, folder, configure, monkeypatch, tmp_path):
    import datasets
    from huggingface_hub import HfFileSystem

    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", constants.ENDPOINT)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    HfFileSystem.clear_instance_cache()
    hub.repos["owner/name"] = tmp_path / "text"
    return configure(folder, "data.kind=hub", "data.path=owner/name")


def outage(hub, waits, begins, seconds, answer):
    """From the first request that `begins`, give `answer` until the client has waited so long."""
    began = []

    def refuses(method, path):
        began.extend([sum(waits)] if begins(method, path) else [])
        return answer if began and sum(waits) < began[0] + seconds else None

    hub.refuses = refuses


@pytest.mark.slow
@pytest.mark.parametrize("answer", [HANG_UP, (503, {})], ids=["unreachable", "503"])
@pytest.mark.parametrize(
    ("name", "seconds"),
    [("listing", 50), ("a.parquet", 50), ("a.jsonl", 50), ("a.txt.gz", 50), ("a.zip", 500)],
)
def test_a_stream_resumes_after_an_outage(
    hub, streamed, waits, name, seconds, answer, tmp_path, monkeypatch
):
    monkeypatch.setattr("fsspec.spec.AbstractBufferedFile.DEFAULT_BLOCK_SIZE", 2000)
    texts = [random.Random(seed).randbytes(2200).hex() for seed in range(600)]
    (repo := tmp_path / "repo").mkdir()
    hub.repos["owner/name"] = repo
    if name == "a.parquet":
        parquet.write_table(pyarrow.table({"text": texts}), repo / name, row_group_size=100)
    elif name == "a.txt.gz":
        (repo / name).write_bytes(gzip.compress("\n\n".join(texts).encode()))
    elif name == "a.zip":
        with zipfile.ZipFile(repo / name, "w") as archive:
            archive.write(write_jsonl(tmp_path / "a.jsonl", texts), "a.jsonl")
    else:
        write_jsonl(repo / "a.jsonl", texts)
    revision(streamed.root_path, "owner/name", "dataset")  # as an earlier job of a sweep has

    def begins(method, path):
        return name == "listing" or sum(each.endswith(name) for each in hub.downloads) == 4

    outage(hub, waits, begins, seconds, answer)
    assert read_all(streamed) == texts
    assert sum(waits) >= seconds


@pytest.mark.slow
def test_a_job_that_starts_while_connections_are_refused_waits(hub, streamed, waits, monkeypatch):
    revision(streamed.root_path, "owner/name", "dataset")
    hub.shutdown()
    hub.socket.close()
    hub.socket = socket.socket()  # which keeps the port, and refuses until it listens
    hub.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    hub.socket.bind(hub.server_address)

    def sleep(seconds):
        if sum(waits) < 50 <= sum(waits) + seconds:
            hub.socket.listen()
            threading.Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        waits.append(seconds)

    monkeypatch.setattr("geoalloc.hub.time.sleep", sleep)
    assert read_all(streamed) and sum(waits) >= 50


def test_offline_mode_is_no_outage(hub, streamed, waits, monkeypatch):
    revision(streamed.root_path, "owner/name", "dataset")
    for module in ("huggingface_hub.constants", "datasets.config"):
        monkeypatch.setattr(f"{module}.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="Cannot reach the hub"):
        read_all(streamed)
    assert not waits


@pytest.mark.slow
def test_an_outage_that_lasts_ends_the_job_with_its_cause(hub, streamed, waits):
    outage(hub, waits, lambda _, path: path.endswith(".txt"), math.inf, HANG_UP)
    with pytest.raises(UserError, match="Cannot reach the hub for the dataset owner/name"):
        read_all(streamed)
    assert 600 < sum(waits) < 1000


def test_without_a_network_the_first_request_fails_at_once(hub, streamed, waits):
    hub.refuses = lambda *_: HANG_UP
    with pytest.raises(UserError, match="Cannot reach the hub"):
        read_all(streamed)
    assert not waits


@pytest.mark.slow
def test_a_rate_limit_is_waited_out_wherever_it_strikes(hub, use, waits):
    seen = set()

    def once(*request):
        first = request not in seen
        seen.add(request)
        return (429, {"Retry-After": "1"}) if first else None

    hub.refuses = once
    use[0]()
    assert len(waits) > 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "headers", "waited", "message"),
    [
        (429, {}, [1, 2, 4, 8, 16], r"rate limit \(HTTP 429\)"),
        (429, LIMITED, [121] * 5, "rate limit"),
        (429, {"Retry-After": "86400"}, [], "rate limit"),
        (503, {}, [1, 2, 4, 8, 16], "HTTP 503"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, [], "your token"),
        (404, {"X-Error-Code": "RepoNotFound"}, [], "Found no model"),
    ],
)
def test_a_refusal_that_lasts_gives_its_cause(
    hub, configure, waits, status, headers, waited, message
):
    hub.refuses = lambda *_: (status, headers)
    with pytest.raises(UserError, match=message):
        reference_of(configure("owner/name"))
    assert waits == waited


def test_a_file_that_is_held_back_is_not_taken_for_absent(hub, configure, waits):
    hub.refuses = lambda _, path: (429, {}) if path.endswith("tokenizer_config.json") else None
    with pytest.raises(UserError, match="rate limit"):
        ensure_profile(configure("owner/name"))


@pytest.mark.slow
@pytest.mark.parametrize(("status", "cause"), [(401, "not logged in"), (403, "lacks access")])
def test_a_gate_names_the_licence_page(hub, use, waits, status, cause):
    gated = (status, {"X-Error-Code": "GatedRepo"})
    hub.refuses = lambda _, path: gated if "/resolve/" in path else None
    with pytest.raises(UserError, match=f"{cause}.*https://huggingface.co/{use[1]} "):
        use[0]()
    assert not waits
