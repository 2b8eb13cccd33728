"""The manual's examples run as they stand."""

import re

import pytest

from projects import REPOSITORY


@pytest.mark.lengthy
def test_the_examples_of_masks():
    page, names = (REPOSITORY / "docs" / "masks.md").read_text(), {}
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(examples) > 5
    for example in examples:
        exec(example, names)
        assert names["out"].isfinite().all()
    assert names["table"].grad.any()
    assert names["sinks"].grad.all()


@pytest.mark.parametrize("page", ["existing", "grouped", "serving"])
def test_other_examples(page):
    names = {}
    for example in re.findall(
        r"```python\n(.*?)```", (REPOSITORY / f"docs/{page}.md").read_text(), re.DOTALL
    ):
        exec(example, names)
    assert names["out"].isfinite().all()
