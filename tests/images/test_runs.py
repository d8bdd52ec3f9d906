"""Whole runs on images, and every verb after them."""

import base64
import csv
import json
import random
import shutil
from pathlib import Path

import openai
import pytest
from PIL import Image

import finetune
from finetune.cli.main import main
from finetune.model import tower
from finetune.run import sample_log
from finetune.run.folder import RunFolder
from tests.reference import stock
from tests.seeing import COLOURS, colour_folders, keys_for, picture, seeing, stock_inputs, stock_processor
from tests.support import grpo, write_csv
from tests.trained import train

pytestmark = pytest.mark.usefixtures("inline")
LEARNING = {"method": "full", "train__max_steps": 40, "train__batch_size": 8, "data__eval_fraction": 0.25}


def seen(kind="idefics3", **keys):
    return train(model__name=seeing(kind), data__image_size=32, **keys)


def as_url(path):
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(Path(path).read_bytes()).decode()}"},
    }


def test_from_a_folder_of_pictures_to_every_verb(monkeypatch, capsys):
    encoded, encode = [], tower.Tower._encode
    monkeypatch.setattr(tower.Tower, "_encode", lambda *args: (encoded.append(args[1].digest), encode(*args))[1])
    monkeypatch.setattr(tower, "_BYTES_IN_MEMORY", 0)  # as in a large job
    run = seen(data__path=colour_folders(), eval__samples=1, **LEARNING)
    assert len(encoded) < 1.1 * 60, "later epochs take their features from the disk"
    assert (run.verdict.status, run.verdict.score, run.verdict.uses_images) == ("learned", 1, True)
    assert 'src="data:image/jpeg' in (run.path / "report.html").read_text()
    assert finetune.eval(run).label_accuracy == 1

    new = {label: picture(f"new/{label}.png", 7, (50, 90), colour) for label, colour in COLOURS.items()}
    Path("new/torn.png").write_bytes(b"\x89PNG")
    finetune.predict(run, data="new", to="out.csv")
    found = {row["image"]: row for row in csv.DictReader(Path("out.csv").read_text().splitlines())}
    assert {label: found[f"{label}.png"]["prediction"] for label in COLOURS} == {label: label for label in COLOURS}
    assert "broken" in found["torn.png"]["prediction_note"]
    with pytest.raises(finetune.DataError, match="has no image"):
        finetune.predict(run, data=[{"question": "Which?"}], to="none.csv")

    assert run.generate(["", ""], images=[Path(new["red"]), Image.open(new["blue"])]) == ["red", "blue"]
    capsys.readouterr()
    assert main(["generate", str(run.path), "--image", new["green"]]) == 0
    assert capsys.readouterr().out.strip() == "green"

    with finetune.serve(run, port=0, background=True) as server:
        client = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)

        def ask(block):
            return client.chat.completions.create(model="run", messages=[{"role": "user", "content": [block]}])

        assert [ask(as_url(path)).choices[0].message.content for path in new.values()] == list(new)
        on_the_server = str(Path(new["red"]).absolute())
        for url in (on_the_server, f"file://{on_the_server}", "http://127.0.0.1:9/a.png", "data:image/png;base64,AAAA"):
            with pytest.raises(openai.BadRequestError, match="no file or URL is read|broken"):
                ask({"type": "image_url", "image_url": {"url": url}})

    with pytest.raises(finetune.UsageError, match="vision tower"):
        finetune.export(run, format="gguf", to="model.gguf")
    shutil.rmtree("photos")
    with pytest.raises(finetune.UsageError, match="no longer at"):
        finetune.eval(run)
    merged = finetune.export(run, format="merged", to="merged").path
    model, processor = stock(seeing("idefics3"), merged), stock_processor(merged, "idefics3")
    for label, path in new.items():
        inputs = stock_inputs(processor, [{"role": "user", "content": "<image>"}], [path], generation=True)
        assert inputs["pixel_values"].shape[1:] == (1, 3, 32, 32)
        answer = model.generate(**inputs, max_new_tokens=9)[0, inputs["input_ids"].shape[1] :]
        assert processor.decode(answer, skip_special_tokens=True).strip() == label


def test_the_verdict_says_so_when_the_answers_come_from_the_words_alone():
    rng = random.Random(0)
    words = rng.choices(["gold", "sea", "Moon"], k=60)
    rows = [
        {"photo": picture(f"{at}.png", at), "question": word, "answer": f"the {word}"} for at, word in enumerate(words)
    ]
    verdict = seen(data__path=write_csv("rows.csv", rows), **LEARNING).verdict
    assert (verdict.status, verdict.uses_images) == ("no_gain", False)
    assert "does not use the images" in verdict.sentence and verdict.score > verdict.base_score


@pytest.mark.parametrize(
    ("objective", "kind", "method"),
    [("dpo", "gemma3", "qlora"), ("kto", "qwen2_5_vl", "lora8bit"), ("grpo", "qwen3_vl", "lora")],
)
def test_the_other_objectives_tell_rows_apart_by_their_images(objective, kind, method):
    judged = {"dpo": {"chosen": "gold", "rejected": "the sea"}, "kto": {"answer": "gold"}, "grpo": {}}[objective]
    rows = [{"image": picture(f"{at}.png", at), "prompt": "1 What is <image>?"} | judged for at in range(8)]
    rows = [row | {"label": bool(at % 2)} for at, row in enumerate(rows)] if objective == "kto" else rows
    keys = keys_for(kind, rows, method=method, train__max_steps=2, train__batch_size=3, data__eval_fraction=0.25)
    keys |= grpo() if objective == "grpo" else {"objective": objective}
    run = finetune.train(overrides=keys | {"output": "run"}, quiet=True)
    assert not [found for found in run.summary["findings"] if found["guard"] in ("fast_paths", "saved_model")]
    if objective == "grpo":
        assert len({line["images"][0] for line in sample_log.read(run.path)}) == 6
    else:  # the reference's scores, which are kept by key, differ between the images
        from finetune.run.reference import read_reference

        scores = read_reference(run.path, RunFolder(run.path).record().job)
        assert len(set(scores.values())) >= 8
    assert finetune.eval(run).examples == 2


def test_a_run_stops_at_an_image_that_changes_under_it(monkeypatch):
    from finetune.train import stages

    keys, get_ready = keys_for("idefics3", output="run", guards__skip="rehearsal"), stages.get_ready
    monkeypatch.setattr(stages, "get_ready", lambda context: (picture("pics/one.png", 9), get_ready(context))[1])
    with pytest.raises(finetune.FinetuneError, match="has changed since the data was read .*one.png"):
        finetune.train(overrides=keys, quiet=True)


def test_the_recipe_fits_its_card_and_runs_in_miniature():
    plan = finetune.plan("qwen35_9b_vision_24gb")
    text = finetune.plan("qwen35_9b_vision_24gb", overrides={"data.image_size": "auto"})
    assert plan.fits and plan.memory.weights_gib - text.memory.weights_gib == pytest.approx(0.85, abs=0.1)
    assert plan.speed.tokens_per_second < text.speed.tokens_per_second
    run = finetune.train("qwen35_9b_vision_24gb", overrides={"miniature": True, "train.max_steps": 2}, quiet=True)
    assert run.summary["data"]["images"]["count"] == 64 and run.summary["samples"][0]["images"]
    assert not run.summary["findings"]
    assert json.loads((run.model_path / "preprocessor_config.json").read_text())["size"]["longest_edge"] == 128**2
