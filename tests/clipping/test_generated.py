"""Random models whose sizes coincide. `python -m tests.clipping.generator 20000` draws more."""

import collections

import pytest

from tests.clipping.generator import judge


@pytest.mark.filterwarnings("ignore")
def test_none_is_wrong_and_few_are_refused():
    verdicts = collections.defaultdict(list)
    for seed in range(250):
        verdict, why = judge(seed)
        verdicts[verdict].append((seed, why))
    assert not verdicts["wrong"]
    assert len(verdicts["refused"]) < 5
