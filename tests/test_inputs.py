import cloudpickle
import pytest

from geoalloc.data import files as listing
from geoalloc.inputs import Inputs
from geoalloc.train import train
from tests.references import save_reference
from tests.resolved import preview
from tests.running import make_config


class Enough(Exception):
    pass


@pytest.mark.slow
def test_a_sweep_lists_its_corpus_once(toy, monkeypatch, capsys):
    listings, real = [], listing.files_under
    monkeypatch.setattr(listing, "files_under", lambda *given: listings.append(1) or real(*given))
    rules = ("allocation=uniform", "allocation=cosine")
    preview([toy.config(rule, f"data.seed={seed}") for rule in rules for seed in (0, 1)])
    assert capsys.readouterr().out.endswith("4 new\n")
    assert len(listings) == 1


def test_pinned_inputs_travel_to_another_machine(toy):
    inputs, config = Inputs(), toy.config()
    inputs.pin(config)
    there = cloudpickle.loads(cloudpickle.dumps(inputs))
    expected = toy.folder()
    (toy.text / "added.txt").write_text("More text.")
    assert there.run(config).folder == expected != toy.folder()


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "measures"), [("topo_hyper", "profile"), ("calibrated", "calib")])
def test_the_reference_is_measured_in_a_process_of_its_own(
    toy, tmp_path, monkeypatch, rule, measures
):
    def in_subprocess(function, *arguments):
        if function.__name__ == "ensure":
            raise Enough(type(function.__self__).__name__)

    monkeypatch.setattr("geoalloc.processes.in_subprocess", in_subprocess)
    source = f"reference.source={save_reference(tmp_path / 'model')}"
    with pytest.raises(Enough, match=f"(?i){measures}"):
        train(make_config(*toy.arguments(source, f"allocation={rule}")), Inputs())
    assert not (toy.root / "profiles").exists()
