import re
import subprocess
import sys
from pathlib import Path

import pytest
import reference

ROOT = Path(__file__).parents[1]


def test_the_reference_is_that_of_the_code():
    assert reference.PAGE.read_text("utf-8") == reference.page(), "Run python tests/helpers/reference.py."


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], name


def test_the_benchmarks_entry_lists_each_one_that_the_manual_names():
    listing = subprocess.run([sys.executable, ROOT / "benchmarks"], capture_output=True, text=True, check=True).stdout
    named = re.findall(r"python benchmarks (\w+)", "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md")))
    assert {*named} == {*re.findall(r"^\w+", listing, re.MULTILINE)}
