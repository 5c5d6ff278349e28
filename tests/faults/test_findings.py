"""The fuzzer's seeds, and all that it has found. These need no fuzzer."""

import pytest

from .fuzz import FINDINGS
from .readers import READERS
from .seeds import seeds


@pytest.mark.parametrize("reader", READERS)
def test_the_seeds_are_read(reader):
    for seed in seeds(reader):
        READERS[reader](seed)


@pytest.mark.parametrize("name", sorted(path.name for path in FINDINGS.iterdir()))
def test_a_finding_stays_fixed(name):
    READERS[name.partition("-")[0]]((FINDINGS / name).read_bytes())
