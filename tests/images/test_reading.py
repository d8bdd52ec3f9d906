"""Images as users store them, to the examples that a model is shown."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

import finetune
from finetune.common.hub import locate
from finetune.config.compose import compose
from finetune.data.examples import Order
from finetune.data.packs import Packing, shard
from finetune.data.read.images import ImageFile, inspect_image, load_image
from finetune.data.tokens.vision import vision_of
from finetune.prepare.pipeline import read_data
from tests.seeing import chat, colour_folders, picture, seeing
from tests.support import job_for, tiny, write_csv, write_jsonl

ANSWER = {"role": "assistant", "content": "gold"}


def read(path, kind="idefics3", **keys):
    keys = {"model.name": str(seeing(kind)), "data.path": str(path), "data.image_size": 64} | {
        key.replace("__", "."): value for key, value in keys.items()
    }
    return read_data(compose(None, keys))[2]


def examples_of(path, **keys):
    return list(read(path, **keys).corpus.everything())


def blocks(*images):
    return {"messages": [{"role": "user", "content": [*images, {"type": "text", "text": "What?"}]}, ANSWER]}


def test_every_layout_gives_the_same_example():
    content = [Path(picture(f"set/pics/{name}.png", seed)).read_bytes() for seed, name in enumerate("ab")]
    names = ["pics/a.png", "pics/b.png"]
    uris = [f"data:image/png;base64,{base64.b64encode(each).decode()}" for each in content]
    empty, plain = {"type": "image", "text": None}, {"question": "What?", "answer": "gold"}
    turns = [{"from": "human", "value": "<image><image>What?"}, {"from": "gpt", "value": "gold"}]
    rows = [
        chat("<image><image>What?", "gold", *names),
        chat("What?", "gold", *names),
        blocks(empty, empty) | {"images": names},
        blocks(*({"type": "image", "path": name} for name in names)),
        blocks(*({"type": "image", "image": name} for name in names)),
        blocks(*({"type": "image_url", "image_url": {"url": uri, "detail": "low"}} for uri in uris)),
        {"image": names, "conversations": turns, "id": "1"},
        plain | {"image_1": names[0], "image_2": names[1]},
    ]
    paths = [write_jsonl(f"set/{number}.jsonl", [row]) for number, row in enumerate(rows)]
    cells = (json.dumps(names), str(names), " pics/a.png; pics\\b.png")
    paths += [write_csv(f"set/{number}.csv", [plain | {"Scan": cell}]) for number, cell in enumerate(cells)]
    stored = plain | {"images": [{"bytes": each, "path": None} for each in content]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([stored]), "rows.parquet")
    from_python = finetune.api._stored("data.path", [plain | {"images": [Path("set", name) for name in names]}])

    (first,), *others = map(examples_of, [*paths, "rows.parquet", from_python])
    assert [image.digest for image in first.media] == [inspect_image(each).digest for each in content]
    assert [example.key for (example,) in others] == [first.key] * len(others)


def test_a_folder_of_folders_is_a_classifier_and_a_table_in_it_takes_over():
    colour_folders("photos/train", 8)
    picture("photos/test/red/new.png")
    Path("photos/train/.DS_Store").write_bytes(b"\0")
    data = read("photos")
    assert {label.name for label in data.labels} == {"red", "green", "blue"}
    assert (data.report.train_examples, data.report.eval_examples) == (24, 1)
    assert data.report.images.sides == (64, 64, 64)
    assert read("photos", "qwen3_vl", data__image_size="auto").prompting.vision.size == 512

    assert len(set(data.report.notes)) == len(data.report.notes)
    picture("photos/train/loose.png")
    with pytest.raises(finetune.DataError, match=r"in no label's folder \(train/loose.png\)"):
        read("photos")

    write_csv("photos/train/metadata.csv", [{"file_name": "red/0.png", "text": "A red thing"}])
    (example,) = read("photos").corpus.everything().with_references()
    assert (example.reference.prompt, example.reference.answer) == ("<image>", "A red thing")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("What?", "gold", "gone.png"), "missing .*gone.png"),
        (chat("What?", "gold", "cut.jpg"), "broken"),
        (chat("What?", "gold", "huge.png"), "over 80,000,000 pixels"),
        (chat("What?", "gold", "pages.tif"), "several pages"),
        (chat("What?", "gold", "https://example.com/a.png"), "not fetched"),
        (chat("<image><image>", "gold", "a.png"), "marks 2, and lists 1"),
        (chat("<image>What?", "gold"), "marks 1, and lists 0"),
        (blocks({"type": "image"}), "marks 1, and lists 0"),
        ({"messages": [ANSWER | {"role": "user"}, ANSWER | {"content": [{"type": "image", "path": "a.png"}]}]}, "user"),
    ],
)
def test_a_bad_image_is_refused_with_its_line_or_skipped(row, cause):
    picture("a.png")
    Path("cut.jpg").write_bytes(Path(picture("whole.jpg")).read_bytes()[:-900])
    if "huge.png" in str(row):
        Image.new("1", (9000, 9000)).save("huge.png")
    Image.new("L", (9, 9)).save("pages.tif", save_all=True, append_images=[Image.new("L", (9, 9))])
    path = write_jsonl("rows.jsonl", [chat("What?", "gold", "a.png"), row])
    with pytest.raises(finetune.DataError, match=f"(?s)line 2: .*{cause}"):
        read(path)
    assert read(path, data__on_bad_row="skip").report.dropped == 1


@pytest.mark.parametrize(("kind", "cause"), [("llama", "llama model reads only text"), ("mistral3", "for mistral3")])
def test_another_familys_images_are_refused_by_name(kind, cause):
    path = write_csv("rows.csv", [{"file": picture("a.png"), "question": "What?", "answer": "gold"}])
    with pytest.raises(finetune.DataError, match=cause):
        read(path, model__name=str(tiny(kind)))
    assert read(path, model__name=str(tiny(kind)), data__ignore="file").report.images is None


def test_a_text_model_still_trains_on_rows_that_only_name_their_scans():
    path = write_csv("rows.csv", [{"scan": "elsewhere.png", "question": "<image> is a tag of SVG?", "answer": "yes"}])
    assert read(path, model__name=str(tiny())).report.kept == 1


def test_any_kind_of_image_is_shown_upright_and_in_its_colours():
    def saved(image, form, **options):
        image.save(content := io.BytesIO(), form, **options)
        return content.getvalue()

    clear = Image.new("P", (8, 8))
    colours = {
        saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG"): (255, 255, 255),
        saved(Image.new("LA", (8, 8), (0, 128)), "PNG"): (127, 127, 127),
        saved(clear, "PNG", transparency=0): (255, 255, 255),
        saved(Image.new("RGB", (8, 8), "red").quantize(), "GIF"): (255, 0, 0),
        saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"): (255, 0, 0),
        saved(Image.new("I;16", (8, 8), 25700), "PNG"): (100, 100, 100),
        saved(Image.new("L", (8, 8), 100), "BMP"): (100, 100, 100),
    }
    for content, colour in colours.items():
        assert load_image(content).getpixel((4, 4)) == pytest.approx(colour, abs=2)

    lying, exif = Image.new("RGB", (40, 20), "blue"), Image.Exif()
    lying.paste("red", (0, 0, 20, 20))
    exif[ExifTags.Base.Orientation] = 6
    for form in ("JPEG", "PNG", "WEBP", "TIFF"):
        upright = load_image(content := saved(lying, form, exif=exif))
        assert upright.size == inspect_image(content)[2:] == (20, 40), form
        assert upright.getpixel((10, 5)) == pytest.approx((255, 0, 0), abs=12), form


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma4", "idefics3", "smolvlm"])
@settings(max_examples=15)
@given(st.integers(1, 400), st.integers(3, 400), st.sampled_from([32, 100, 200]))
def test_an_images_tokens_are_counted_from_its_size_as_its_processor_cuts_it(kind, width, height, size):
    vision = vision_of(locate(str(seeing(kind))), size)
    if max(width, height) > 100 * min(width, height):
        return
    text = vision.expanded(vision.marker, [ImageFile("", "", width, height)])
    found = vision.image_processor([Image.new("RGB", (width, height))], return_tensors="np")
    if kind == "qwen3_vl":
        expected = found["image_grid_thw"].prod() // 4
    elif kind == "gemma4":
        expected = found["num_soft_tokens_per_image"][0]
    else:
        expected = found["pixel_values"].shape[1] * vision.tile_tokens
    assert text.count(vision.token) == expected


def test_no_length_cuts_an_image():
    row = chat("<image>What?", "gold", picture("a.png"), picture("b.png", 1))
    row["messages"] += chat("And <image>?", "sea")["messages"]
    path = write_jsonl("rows.jsonl", [row])
    (whole,) = examples_of(path)
    token = whole.ids[whole.media[0].start]
    for length in (whole.media[1].start + 1, whole.media[1].end, len(whole.ids) - 1):
        (cut,) = examples_of(path, data__max_length=length, data__overlong="truncate")
        assert (cut.ids == token).sum() == sum(image.tokens for image in cut.media)
        assert cut.media == whole.media[: 1 + (length > whole.media[1].end)]


def test_a_changed_image_changes_the_job_and_a_moved_one_does_not():
    picture("one/a.png")
    write_csv("one/rows.csv", [{"image": "a.png", "answer": "gold"}])
    shutil.copytree("one", "other")

    def job(folder):
        keys = {"model.name": str(seeing("idefics3")), "data.path": f"{folder}/rows.csv", "hardware": "cpu"}
        return job_for(keys | {"data.image_size": 64})

    first = job("one").id
    assert job("other").id == first
    picture("other/a.png", seed=1)
    assert job("other").id != first == job("one").id
    assert job("other").corpus.everything()[0].media[0].digest == inspect_image("other/a.png").digest
    picture("other/a.png")
    assert job("other").id == first


def test_questions_on_one_image_stay_together_and_share_it():
    rows = [chat(f"Is it {n}?", f"no {n}", picture(f"{image}.png", image)) for n in range(5) for image in range(12)]
    trained, held_out = read(write_jsonl("rows.jsonl", rows), data__image_size=128).corpus.split()
    assert len(held_out) == 5 and not set(held_out.column("image")) & set(trained.column("image"))
    order = Order(trained, 10, seed=0)
    assert sorted(position for step in range(1, 7) for position in order.positions(step)) == list(range(55))
    assert order.positions(1) != order.positions(7)

    step = order.step(1)
    ((pack,),) = shard(step, 1, Packing(2048))
    assert len(pack.media) == 2 and len(pack.ids) < sum(len(example.ids) for example in step) / 2
    for place, target in zip(pack.predicting, pack.targets, strict=True):
        segment = next(each for each in pack.segments if place < each.end)
        context = np.concatenate([pack.ids[part.start : min(part.end, place + 1)] for part in segment.path])
        assert any(np.array_equal(each.ids[: len(context) + 1], [*context, target]) for each in step)
    assert all(shard(step, 5, Packing(2048))), "no rank is left idle for the sake of sharing"
