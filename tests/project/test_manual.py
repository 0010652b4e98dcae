"""The README and the manual tell the truth."""

import re
import textwrap

import pytest

import keras_kv_ckpt as kv
from tests.processes import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def code_of(page):
    """The page's `python` blocks, on the lines where they stand, so that a traceback points at the page."""
    text, code = page.read_text("utf-8"), ""
    for block in _BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + textwrap.dedent(block[2])
    return code


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path):
    run_python(f"exec(compile({code_of(page)!r}, {str(page)!r}, 'exec'))", cwd=tmp_path)


def test_blocks_are_found_also_inside_lists(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\na = 1\n```\n```py\nb = 2\n```\n1. Then:\n   ```python\n   c = 3\n   ```\n")
    assert code_of(page) == "\na = 1\n\n\n\n\n\n\nc = 3\n"


def test_the_reference_has_every_public_name():
    listed = re.findall(
        r"^::: keras_kv_ckpt\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE
    )
    assert sorted(listed) == sorted(kv.__all__)


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_lead_to_files(name):
    """MkDocs checks those in the manual."""
    targets = re.findall(r"\]\((?!\w+://|#)([^)#]+)", (ROOT / name).read_text("utf-8"))
    assert [target for target in targets if not (ROOT / target).exists()] == []
