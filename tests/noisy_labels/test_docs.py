import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["audit", "from-cleanlab", "choosing"])
def test_the_code_runs_as_it_stands_and_finds_the_wrong_labels(page):
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    if page == "choosing":
        assert names["auto"].noise_rate == pytest.approx(0.3, abs=0.05)
    else:
        assert names["report"].wrong[:40].sum() >= 30
        assert names["report"].wrong[40:].mean() < 0.02
