"""Write stored_70fd7f4/ and expected_70fd7f4.json with the code of that commit, the second release.

    python -m tests.release.write_70fd7f4 RELEASED_CHECKOUT

A test that fails is never mended by running it on newer code.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.release import usage
from tests.release.usage import only, read_json, run
from tests.release.write_fixtures import stop, use_code_of, write_corpus

# The corpus is the first release's. Of the cache, only the plans cannot be made again.
LEFT_OUT = shutil.ignore_patterns(
    "corpus.jsonl", "logs", "locks", "digests*", "markers", ".*.partial"
)


def write_stored(folder):
    """Leave a sweep in the middle of its third run, and a search after its first confirming one."""
    stop(folder, "train", usage.MUON_SWEEP, "outputs/runs/muon-*/cosine-*/seed1/metrics.csv", 30)
    run(folder, "evaluate", *usage.EVALUATE)
    stop(folder, "search", usage.SEARCH, "outputs/runs/search-*/uniform-*/seed2/result.json")


def observe(stopped, unbroken):
    run(unbroken, "train", *usage.MUON_SWEEP)
    run(unbroken, "evaluate", *usage.EVALUATE)
    run(unbroken, "search", *usage.SEARCH)
    return {
        "status": usage.status(stopped, "muon"),
        "muon_runs": usage.outcomes(unbroken, "muon"),
        "scores": usage.scores(unbroken),
        "score_deltas": usage.deltas(stopped, "other"),
        "search": read_json(only(unbroken, "outputs/searches/*/search.json")),
    }


def main(released):
    use_code_of(released)
    with tempfile.TemporaryDirectory() as scratch:
        folder, unbroken = Path(scratch, "stored"), Path(scratch, "unbroken")
        folder.mkdir()
        shutil.copy(usage.STORED / "corpus.jsonl", folder)
        write_corpus(folder / "other.jsonl", 8, seed=1)
        shutil.copytree(folder, unbroken)
        write_stored(folder)
        shutil.rmtree(usage.SECOND_STORED, ignore_errors=True)
        shutil.copytree(folder, usage.SECOND_STORED, ignore=LEFT_OUT)
        usage.SECOND_EXPECTED.write_text(json.dumps(observe(folder, unbroken), indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
