import pytest
from huggingface_hub import constants

from geoalloc import machine
from tests.data import loopback_hub as fake
from tests.references import measuring, save_reference
from tests.running import make_config


@pytest.fixture
def folder(tmp_path):
    return save_reference(tmp_path / "model")


@pytest.fixture
def configure(tmp_path):
    return lambda source, *more: make_config(
        *measuring(tmp_path, source, "reference.device=cpu", *more)
    )


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A loopback server stands in for the hub, and serves `folder` into an empty cache."""
    with fake.loopback_hub(folder, tmp_path / "home") as server:
        server.cache = tmp_path / "home" / "hub"
        endpoint = server.env["HF_ENDPOINT"]
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # keeps its port
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 1)  # spares the start of worker processes
