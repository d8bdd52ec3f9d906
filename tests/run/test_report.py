import os
import re
import subprocess

import pytest

from tests.support import needs, write_csv
from tests.trained import train

pytestmark = pytest.mark.usefixtures("inline")


@pytest.mark.slow
def test_the_report_renders_offline_and_users_text_stays_text():
    needs("chromium")
    attack = '<img src=x onerror="document.title=1"><script>document.title=2</script>'
    run = train(
        data__path=write_csv("rows.csv", [{"q": attack + str(n), "a": attack, attack: ""} for n in range(3)]),
        eval__samples=1,
    )
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--user-data-dir=profile", "--dump-dom"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    page = subprocess.run(
        ["chromium", *flags, (run.path / "report.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert "<title>run · finetune</title>" in page and page.count("<polyline") == 4
    assert "&lt;script&gt;" in page and not re.search("<script|<img|<link|https?://", page)


def test_the_loss_axis_fits_the_data():
    from finetune.report.charts import chart

    marks = [float(label) for _, label in chart("Loss", {"training": [(1, 11.35), (2, 11.18)]}).y_ticks]
    assert 11.1 <= marks[0] <= 11.18 and 11.35 <= marks[-1] <= 11.4
    assert len(chart("Loss", {"training": [(1, 0.693)]}).y_ticks) == 2
