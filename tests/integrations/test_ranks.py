import pytest

from tests.train.test_distributed import torchrun


def test_each_framework_clips_a_group_that_spans_two_ranks(tmp_path):
    for framework in ("accelerate", "lightning", "transformers"):
        pytest.importorskip(framework)
    result = torchrun("-m", "tests.integrations.ranks", tmp_path)
    assert result.returncode == 0, result.stderr
