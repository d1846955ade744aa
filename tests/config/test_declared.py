import math
from dataclasses import dataclass, is_dataclass

import pytest

from geoalloc.__main__ import VERBS
from geoalloc.cli.command import schema_of
from geoalloc.cli.schema import declared_keys
from geoalloc.settings import check_bounds, hashed


@pytest.mark.parametrize("verb", VERBS)
def test_every_key_says_what_it_means(verb):
    keys = declared_keys(schema_of(verb))
    assert "root" in keys
    for name, key in keys.items():
        assert is_dataclass(key.type) or key.metadata["about"].endswith("."), name


@dataclass
class Section:
    rate: float | None = hashed(1.0, "A rate.", gt=0)
    count: int = hashed(1, "A count.", ge=1, le=1000)
    kind: str = hashed("a", "A kind.", choices=("a", "b"))


@pytest.mark.parametrize(
    ("given", "refusal"),
    [
        *(({"rate": rate}, "s.rate must be above 0") for rate in (0, math.nan, math.inf)),
        ({"count": 0}, "s.count must be at least 1, not 0"),
        ({"count": 1001}, "s.count must be at most 1,000, not 1001"),
        ({"count": 10**400}, "s.count must be at most"),
        ({"kind": "c"}, "s.kind must be one of a, b, not 'c'"),
    ],
)
def test_bounds(given, refusal):
    check_bounds(Section(rate=None, count=1000), "s")
    with pytest.raises(ValueError, match=refusal):
        check_bounds(Section(**given), "s")
