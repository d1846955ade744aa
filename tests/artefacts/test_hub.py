"""The hub's real client, against a loopback server that refuses as the hub does."""

from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer

from geoalloc.artefacts.inputs import Inputs
from geoalloc.commands.calibrate import calibrate
from geoalloc.commands.diagnose import diagnose
from geoalloc.commands.prepare import prepare
from geoalloc.system.errors import UserError
from tests.artefacts.test_loading import assert_loads_as, saved
from tests.references import save_reference, tiny_model
from tests.resolved import ensure_profile, ensure_tokens, probe_documents, reference_of

LIMITED = {"RateLimit": '"api";r=0;t=120', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'}


@pytest.fixture
def waits(monkeypatch):
    waited = []
    clock = SimpleNamespace(sleep=waited.append, monotonic=lambda: sum(waited))
    monkeypatch.setattr("geoalloc.system.hub.time", clock)
    monkeypatch.setattr("huggingface_hub.utils._http.time", clock)
    return waited


@pytest.fixture(params=["model", "tokenizer", "dataset"])
def use(request, hub, folder, configure, monkeypatch, tmp_path):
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
    import datasets
    from huggingface_hub import HfFileSystem

    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", constants.ENDPOINT)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    HfFileSystem.clear_instance_cache()
    config = configure(folder, "data.kind=hub", "data.path=owner/name")
    hub.repos["owner/name"] = tmp_path / "text"
    return lambda: probe_documents(config), "datasets/owner/name"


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


@pytest.mark.slow
@pytest.mark.parametrize("repo", ["owner/name", "deepseek-ai/deepseek-coder-tiny"])
def test_the_tokenizer_is_the_one_that_transformers_gives_for_the_id(hub, configure, repo):
    save_reference(hub.folder, "gpt2")
    (hub.folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    with reference_of(configure(repo)).loaded() as (_, tokenizer):
        assert type(tokenizer) is type(AutoTokenizer.from_pretrained(repo))
        assert (type(tokenizer).__name__ == "GPT2Tokenizer") == (repo == "owner/name")


def weights_fetched(hub):
    return [path for path in hub.downloads if path.endswith(".safetensors")]


@pytest.mark.slow
@pytest.mark.parametrize("verb", [diagnose, lambda *given: calibrate(*given, lambda *_: [])])
def test_a_command_that_purges_downloads_once(hub, configure, verb, monkeypatch):
    monkeypatch.setattr("geoalloc.reporting.figures.drawing.save_figure", lambda _, stem: stem)
    small = [
        "diagnose.sequences=2",
        "diagnose.sets=0",
        "calibrate.sequences=4",
        "allocation=cosine",
    ]
    small += ["diagnose.length=32", "calibrate.length=32", "calibrate.check_sequences=2"]
    verb(configure("owner/name", "reference.purge=true", *small), Inputs())
    assert len(weights_fetched(hub)) == 1
    assert not list(hub.cache.glob("models--*"))


@pytest.fixture
def paper(hub, configure, tmp_path):
    hub.repos["owner/other"] = saved(tiny_model(seed=1), tmp_path / "other", max_shard_size="99KB")
    (tmp_path / "other/consolidated.safetensors").write_text("a second copy, as Mistral keeps")
    names = ("owner/name", "owner/other")
    return [configure(name, "experiment=paper_diagnostics") for name in names]


@pytest.mark.slow
def test_prepare_gives_the_sizes_and_fetches_each_model_once(hub, paper, caplog, monkeypatch):
    said = []
    hub.refuses = lambda _, path: said.append(caplog.text) if path.endswith("tensors") else None
    prepare(paper, Inputs())
    files = [hub.folder / "model.safetensors", *hub.repos["owner/other"].glob("model-*")]
    assert f"Fetching {sum(file.stat().st_size for file in files) / 1000:.1f} kB" in said[0]
    prepare(paper, Inputs())
    assert len(weights_fetched(hub)) == len(files) > 2
    assert not (paper[0].root_path / "tokens").exists()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads_as(paper[1], tiny_model(seed=1))


@pytest.mark.slow
def test_prepare_fetches_no_weights_unless_all_can_be_had(hub, paper, monkeypatch):
    gated = (403, {"X-Error-Code": "GatedRepo"})
    hub.refuses = lambda _, path: gated if "other/resolve/" in path else None
    with pytest.raises(UserError, match=r"huggingface\.co/owner/other"):
        prepare(paper, Inputs())
    hub.refuses = lambda *_: None
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=300_000))
    with pytest.raises(UserError, match="larger disk"):
        prepare(paper, Inputs())
    assert not weights_fetched(hub)
