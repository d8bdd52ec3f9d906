"""The page in a real browser, served by the real command."""

import csv
import json
import os
import re
import shutil
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import finetune
from finetune.run import row_scores
from tests.objectives.tool_user import with_tools
from tests.seeing import colour_folders, seeing
from tests.support import needs, start, tickets, tiny, write_csv
from tests.trained import memorised, train

pytestmark = pytest.mark.slow

ATTACK = "<img src=x onerror=alert(1)>"
PATIENCE_MILLISECONDS = 180_000
expect.set_options(timeout=PATIENCE_MILLISECONDS)


@pytest.fixture
def tab():
    """It fails the test if a script fails, opens a dialog, or asks any other host."""
    needs("chromium")
    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page()
        tab.set_default_timeout(PATIENCE_MILLISECONDS)
        tab.on("pageerror", faults.append)
        tab.on("dialog", faults.append)
        tab.on(
            "request", lambda request: re.match(r"http://127\.0\.0\.1:|data:", request.url) or faults.append(request)
        )
        yield tab
        browser.close()
    assert not faults


@contextmanager
def served(port):
    """It ends as a lost SSH session does, with no chance to clean up."""
    process = start("ui", "--port", port, start_new_session=True)
    try:
        yield process.stdout.readline().split()[1]
    finally:
        os.killpg(process.pid, 9)
        process.wait()


@pytest.fixture
def stop_what_is_left():
    yield
    for row in finetune.runs():
        Path(row["path"], ".stop").touch()


def press(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def ask(tab, text):
    """Returns the cards of the tuned model and of the base."""
    tab.get_by_label("Your message").fill(text)
    tab.keyboard.press("Enter")
    expect(tab.locator(".question").last).to_have_text(text)
    expect(tab.get_by_role("button", name="Send")).to_be_enabled()
    assert not tab.locator(".grid > .problem, [data-side=tuned] .problem").all_inner_texts()
    return (tab.locator(f"[data-side={side}]").last for side in ("tuned", "base"))


@pytest.mark.usefixtures("stop_what_is_left", "inline")
def test_from_an_uploaded_table_to_a_run_a_comparison_a_chat_and_predictions(tab, tmp_path_factory):
    rows = [row | {"text": f"{ATTACK} {row['text']}"} for row in tickets(200)]
    elsewhere = tmp_path_factory.mktemp("laptop")
    write_csv(elsewhere / "my tickets.csv", rows)
    write_csv(elsewhere / "new.csv", [{"id": place, "Notiz": row["text"]} for place, row in enumerate(rows[:7])])
    shutil.copytree(tiny(), "base")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    with served(port) as url:
        tab.goto(url)
        tab.get_by_role("link", name="Start the first run").click()
        tab.get_by_label("Upload…").set_input_files(elsewhere / "my tickets.csv")
        expect(tab.get_by_text("Uploaded my tickets.csv")).to_be_visible()
        tab.get_by_label("Model").fill("base")
        tab.get_by_label("Method").select_option("lora")
        tab.get_by_label("Column of prompts").fill("text")
        tab.get_by_label("Column of answers").fill("categry")
        tab.get_by_label("Name of the run").fill("good")
        tab.get_by_label("Further settings").fill("train.max_steps=400 train.lr=5e-3 train.batch_size=4 eval.samples=0")
        press(tab, "Show the rows and the plan")
        expect(tab.locator(".field", has=tab.get_by_label("Column of answers"))).to_contain_text(
            "Did you mean category"
        )

        tab.get_by_label("Column of answers").fill("category")
        press(tab, "Show the rows and the plan")
        expect(tab.locator("pre mark").first).to_contain_text(rows[0]["category"])
        expect(tab.locator("pre.example").first).to_contain_text(rows[0]["text"])
        command = tab.locator("#start pre").inner_text()
        press(tab, "Start")
        expect(tab.locator("#progress")).to_contain_text("tokens/s")
        tab.reload()
        press(tab, "Stop")
        expect(tab.locator("h1")).to_contain_text("stopped")
        stopped = finetune.Run("runs/good").summary
        assert 0 < stopped["steps"] < 400 and stopped["command"] == command
        press(tab, "Resume")
        expect(tab.locator("h1")).to_contain_text("running")

    expect(tab.locator("#offline")).to_be_visible()
    assert finetune.runs()[0]["status"] == "running"
    data = next(Path("runs/.uploads").glob("*/*"))
    keys = {"data__path": data, "data__prompt": "text", "data__response": "category", "model__name": "base"}
    poor = train(output="runs/poor", train__lr=1e-5, train__max_steps=1, **keys)

    with served(port) as url:
        tab.goto(url)
        tab.get_by_role("link", name="good", exact=True).click()
        expect(tab.locator(".verdict")).to_contain_text("The model has learned")
        expect(tab.locator(".plot canvas").first).to_be_visible()
        good = finetune.Run("runs/good")
        assert [line["step"] for line in good.metrics if "loss" in line] == list(range(1, 401))

        # The table, and the rows that a run got wrong.
        tab.get_by_role("link", name="Runs", exact=True).click()
        tab.get_by_role("link", name="Rank").click()
        expect(tab.locator("td.run-cell")).to_have_text(["good", "poor"])
        tab.get_by_role("link", name="Rank").click()
        expect(tab.locator("td.run-cell")).to_have_text(["poor", "good"])
        tab.get_by_label("Search the runs").fill("lr=1e-5")
        expect(tab.locator("td.run-cell")).to_have_text(["poor"])
        tab.get_by_role("link", name="poor", exact=True).click()
        wrong = [row for row in row_scores.read(poor.path).rows if row.prediction != row.expected]
        expect(tab.locator("#missed .wrong")).to_have_count(len(wrong))
        tab.get_by_label("Filter the rows").fill("MOON")
        expect(tab.locator("#missed .wrong")).to_have_count(sum("Moon" in row.prompt for row in wrong))

        tab.get_by_role("link", name="Runs", exact=True).click()
        for name in ("good", "poor"):
            tab.get_by_label(f"Compare {name}").check()
        tab.get_by_role("link", name="Status").click()
        expect(tab.locator("[aria-sort]")).to_have_text("Status")
        press(tab, "Compare")
        expect(tab.locator(".verdict")).to_contain_text("good is better, by more than chance")
        expect(tab.locator("tr", has_text="train.lr")).to_contain_text("0.005")
        expect(tab.locator("#rows .right").first).to_be_visible()
        expect(tab.locator(".u-legend").first).to_contain_text("poor, training")

        tab.get_by_role("link", name="good", exact=True).click()
        tab.get_by_role("link", name="Try it").click()
        tuned, base = ask(tab, rows[0]["text"])
        expect(tuned.locator(".answer")).to_have_text(f"model {rows[0]['category']}")
        expect(tuned).to_contain_text("% confident")
        expect(base.locator(".answer")).not_to_be_empty()

        tuned.get_by_role("link").click()
        tab.get_by_label("Upload…").set_input_files(elsewhere / "new.csv")
        expect(tab.get_by_text("Uploaded new.csv")).to_be_visible()
        press(tab, "Predict")
        expect(tab.locator("#predict .problem")).to_contain_text("Notiz")
        tab.get_by_label("Further settings").fill("data.prompt=Notiz")
        press(tab, "Predict")
        with tab.expect_download() as download:
            tab.get_by_role("link", name="Download").click()
        with Path(download.value.path()).open(encoding="utf-8-sig", newline="") as file:
            answers = [(row["Notiz"], row["prediction"]) for row in csv.DictReader(file)]
    assert answers == [(row["text"], row["category"]) for row in rows[:7]]


@pytest.mark.usefixtures("inline")
def test_a_chat_streams_what_generate_gives_and_shows_calls(tab):
    whole = memorised(output="runs/whole", method="full", train__lr=3e-3)
    train(output="runs/tools", train__max_steps=1, train__lr=1e-6, train__batch_size=2, **with_tools())
    with finetune.ui(port=0, background=True) as page:
        tab.goto(page.url.replace("/?", "/try?path=whole&"))
        with tab.expect_response(re.compile("/answers")) as response:
            tuned, _ = ask(tab, "What is the sea?")
        assert whole.generate("What is the sea?") == "blue water"
        expect(tuned.locator(".answer")).to_have_text("model blue water")
        assert response.value.headers["transfer-encoding"] == "chunked"
        with tab.expect_request(re.compile("/answers")) as request:
            ask(tab, "Name a city.")
        assert [turn["content"] for turn in json.loads(request.value.post_data)["tuned"]][1:] == [
            "blue water",
            "Name a city.",
        ]

        tab.get_by_label("The run to try").select_option("tools")
        tab.wait_for_url(re.compile("path=tools"))
        tuned, _ = ask(tab, "0 sea")
        expect(tuned.locator("code")).to_have_text('cargo({"port": "sea"})')
        expect(tuned.locator(".turn.tool")).to_have_text("cargo wind")


@pytest.mark.long
@pytest.mark.usefixtures("inline")
def test_images_are_shown_and_asked_about(tab):
    keys = {"data__path": colour_folders(), "data__image_size": 64, "train__max_steps": 1}
    train(output="runs/images", model__name=seeing("smolvlm"), **keys)
    with finetune.ui(port=0, background=True) as page:
        tab.goto(page.url.replace("/?", "/run?path=images&"))
        image = tab.locator("#missed img").first
        image.scroll_into_view_if_needed()
        expect(image).to_have_js_property("naturalWidth", 64)
        tab.get_by_role("link", name="Try it").click()
        tab.get_by_label("Images to ask about").set_input_files("photos/red/0.png")
        tuned, _ = ask(tab, "")
        expect(tab.locator(".question img")).to_have_js_property("naturalWidth", 64)
        expect(tuned.locator(".answer")).to_have_text(re.compile("red|green|blue"))
