"""What is shipped: the wheel, the public names and the docs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import finetune
from finetune.cli.arguments import parse
from finetune.config.keys import flatten, parse_overrides
from scripts.generate_docs import regenerated
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_verbs_are_not_shadowed_by_the_subpackages_of_the_same_name():
    assert all(callable(getattr(finetune, name)) for name in finetune.__all__)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_are_current_and_their_commands_parse(page):
    import shlex

    text = page.read_text()
    assert regenerated(text) == text, "run scripts/generate_docs.py"
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text))
    for line in re.findall(r"^finetune ([^#\n]*)", text.replace("\\\n", " "), re.M):
        overrides = parse_overrides(getattr(parse(shlex.split(line)), "overrides", []))
        flatten({key.lstrip("~"): value for key, value in overrides.items()}, "")


@pytest.mark.slow
def test_a_wheel_trains_outside_the_checkout():
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    (wheel,) = Path().glob("*.whl")
    subprocess.run([sys.executable, "-m", "zipfile", "-e", wheel, "site"], check=True)
    code = (
        "import finetune; assert '/site/' in finetune.__file__; "
        "run = finetune.train('opt125m_lora8bit', overrides={'miniature': True, 'train.max_steps': 2}); "
        "assert run.status == 'finished'"
    )
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(Path("site").absolute())}, check=True
    )
