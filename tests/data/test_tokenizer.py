"""A tokenizer of the user's encodes each text one way, whole, and as its file says."""

import json

import pytest
from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer

from geoalloc.data.tokenizer import train_bpe
from geoalloc.errors import UserError
from geoalloc.evaluate import evaluate
from geoalloc.evaluation.settings import EvaluateConfig, ScoredData
from geoalloc.exporting.folder import export_tokenizer
from geoalloc.inputs import Inputs
from geoalloc.model.saving import load_tokenizer
from geoalloc.probes.sequences import vocabulary
from tests.data.corpora import TRUST, config_for, prose, write_jsonl
from tests.resolved import ensure_tokens

pytestmark = pytest.mark.slow

TEXTS = [f"The {text}" for text in prose(400)]


@pytest.fixture
def saved(tmp_path):
    """Save a BPE with some changes, and give its folder."""

    def saved(change, **settings):
        (folder := tmp_path / "own").mkdir()
        train_bpe(TEXTS, 300, folder)
        change(tokenizer := Tokenizer.from_file(str(folder / "tokenizer.json")))
        tokenizer.save(str(folder / "tokenizer.json"))
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
        return folder

    return saved


def prepared(tmp_path, folder, *more):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    return ensure_tokens(config_for(tmp_path / "out", path, f"size.tokenizer={folder}", *more))


def test_dropout_and_truncation_are_not_stored_scored_with_or_exported(tmp_path, saved):
    expected = []

    def change(tokenizer):
        expected.extend(tokenizer.encode(TEXTS[0]).ids)
        tokenizer.model.dropout = 0.5
        tokenizer.enable_truncation(5)

    folder = saved(change)  # as an earlier run's folder holds it, too
    stored = prepared(tmp_path, folder).tokenizer_folder
    (out := tmp_path / "export").mkdir()
    export_tokenizer(folder, out)
    for each in (stored, out):
        assert Tokenizer.from_file(str(each / "tokenizer.json")).encode(TEXTS[0]).ids == expected
        assert AutoTokenizer.from_pretrained(each).encode(TEXTS[0]) == expected
    assert load_tokenizer(folder).encode(TEXTS[0]) == expected
    theirs = AutoTokenizer.from_pretrained(folder)
    assert vocabulary(theirs).encode(TEXTS[0]) == expected != theirs.encode(TEXTS[0])


def test_a_file_that_transformers_would_rebuild_otherwise_is_refused(tmp_path, saved):
    from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

    def change(tokenizer):
        tokenizer.pre_tokenizer = Sequence([Split(" ", "isolated"), ByteLevel(False)])

    folder = saved(change, tokenizer_class="GPT2Tokenizer")
    with pytest.raises(UserError, match=r"encodes the text otherwise.*PreTrainedTokenizerFast"):
        prepared(tmp_path, folder)
    path = folder / "tokenizer_config.json"
    path.write_text(path.read_text().replace("GPT2Tokenizer", "PreTrainedTokenizerFast"))
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXTS[1]).ids
    assert prepared(tmp_path, folder).train[: len(ids)].tolist() == ids  # the first is held out


def test_a_tokenizer_that_loses_text_stops_every_command_until_allowed(tmp_path, saved):
    folder = saved(lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Lowercase()))
    for stored in (False, True):
        with pytest.raises(UserError, match=rf"loses 0\.3\d% .* such as 'T'.*{TRUST}"):
            prepared(tmp_path, folder)
        assert (tmp_path / "out/tokens").exists() == stored
        assert prepared(tmp_path, folder, TRUST).train_windows


def test_one_that_loses_only_the_scored_text_trains_but_does_not_score(tmp_path, saved, toy):
    folder = saved(lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.NFKC()))
    corpus = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    assert toy.train(f"size.tokenizer={folder}", f"data.path={corpus}").outcome == "finished"
    data = ScoredData("files", str(write_jsonl(tmp_path / "b.jsonl", ["The ﬁrst ﬂoor."])))
    with pytest.raises(UserError, match=f"The tokenizer loses .*{TRUST}"):
        evaluate(EvaluateConfig(str(toy.root), data=data, device="cpu"), Inputs())
