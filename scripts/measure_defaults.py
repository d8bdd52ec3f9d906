"""Train on one of the tasks from which the defaults were chosen, and print the held-out loss of each epoch.

    python scripts/measure_defaults.py FOLDER TASK ROWS [key=value …]

FOLDER has the public files that the tasks below name. Rows are kept short, so that a CPU can train on many of them.
"""

import csv
import itertools
import json
import random
import re
import sys
import tempfile
from pathlib import Path

import yaml

import finetune

HELD_OUT = 60
MOST_WORDS = 12


def labels(folder, rows, rng):
    """Banking77 (PolyAI): a customer's question and its intent. Ten intents, or all where ten have too few rows."""
    with (folder / "banking77_train.csv").open(newline="") as file:
        pairs = [(row["text"], row["category"]) for row in csv.DictReader(file)]
    intents = sorted({intent for _, intent in pairs})
    if rows < 1000:
        intents = rng.sample(intents, 10)
    return [pair for pair in pairs if pair[1] in intents]


def extraction(folder, rows, rng):
    """Model-written orders, to be turned into JSON. Numbers in words become digits, and a missing city is null."""
    speakers = re.findall(r"^([A-Z]{4,8}):$", (folder / "tinyshakespeare.txt").read_text(), re.MULTILINE)
    names = sorted({speaker.title() for speaker in speakers})
    cities = ["Oslo", "Lima", "Paris", "Cairo", "Delhi", "Perth", "Rome", "Tokyo", "Boston", "Dublin", "Madrid", None]
    things = ["lamps", "chairs", "cups", "books", "hats", "maps", "keys", "bags", "pens", "drums", "tents", "boots"]
    numbers = {"two": 2, "three": 3, "a pair of": 2, "five": 5, "half a dozen": 6, "nine": 9, "a dozen": 12, "40": 40}
    forms = [
        "Send {count} {things} to {name}{place}.",
        "{name}{place} wants {count} {things}",
        "{count} {things} for {name}{place}, not {other}",
        "{other} says {name}{place} needs {count} {things}",
        "not {wrong} but {count} {things}: {name}{place}",
    ]
    pairs = []
    for _ in range(2 * (rows + HELD_OUT)):
        name, other = rng.sample(names, 2)
        count, wrong = rng.sample(list(numbers), 2)
        city = rng.choice(cities)
        place = f" in {city}" if city else ""
        fields = {"name": name, "other": other, "count": count, "wrong": wrong, "place": place}
        order = rng.choice(forms).format(things=rng.choice(things), **fields)
        pairs.append((order, json.dumps({"to": name, "city": city, "n": numbers[count]})))
    return pairs


def style(folder, rows, rng):
    """Shakespeare: the last line of a speech, and the first line of the reply."""
    speeches = [block.splitlines()[1:] for block in (folder / "tinyshakespeare.txt").read_text().split("\n\n")]
    return [(one[-1], other[0]) for one, other in itertools.pairwise(speeches) if one and other]


def chat(folder, rows, rng):
    """OASST1 (the OpenAssistant volunteers): the opening words of a user's turn, and those of the reply."""
    pairs = []
    for line in (folder / "oasst1_val_messages.jsonl").read_text().splitlines():
        turns = [" ".join(turn["content"].split()[:MOST_WORDS]) for turn in json.loads(line)["messages"]]
        pairs += [pair for pair in zip(turns[::2], turns[1::2], strict=False) if "".join(pair).isascii()]
    return [pair for pair in pairs if max(map(len, pair)) < 100]


def calls(folder, rows, rng):
    """Glaive: a request, and the function call that serves it. This task had no part in choosing the defaults."""
    pairs = []
    for row in json.loads((folder / "glaive_toolcall_en_demo.json").read_text()):
        for asked, answer in itertools.pairwise(row["conversations"]):
            if answer["from"] == "function_call" and len(asked["value"] + answer["value"]) < 260:
                call = json.loads(answer["value"])
                arguments = ", ".join(f"{name}={value!r}" for name, value in call["arguments"].items())
                pairs.append((asked["value"], f"{call['name']}({arguments})"))
    return pairs


TASKS = {task.__name__: task for task in (labels, extraction, style, chat, calls)}


def draw(folder, task, rows, seed=0):
    """The rows to train on, and others to hold out. No prompt occurs twice."""
    rng = random.Random(seed)
    pairs = list(dict(TASKS[task](folder, rows, rng)).items())
    rng.shuffle(pairs)
    records = [{"prompt": prompt, "response": response} for prompt, response in pairs]
    return records[HELD_OUT:][:rows], records[:HELD_OUT]


def main(folder, task, rows, *settings):
    given = {key: yaml.safe_load(value) for key, value in (setting.split("=") for setting in settings)}
    trained, held_out = draw(Path(folder), task, int(rows))
    with tempfile.TemporaryDirectory() as scratch:
        eval_path = Path(scratch, "held_out.jsonl")
        eval_path.write_text("".join(json.dumps(row) + "\n" for row in held_out))
        keys = {
            "method": "lora",
            "output": f"{scratch}/run",
            "data.eval_path": str(eval_path),
            "eval.per_epoch": 1,
            "eval.samples": 0,
            "guards.skip": "rehearsal,saved_model,divergence",
        }
        run = finetune.train(data=trained, overrides=keys | given, quiet=True)
        losses = [round(line["eval_loss"], 3) for line in run.metrics if "eval_loss" in line]
        found = {"task": task, "rows": len(trained), **given, "lr": run.plan.learning_rate, "losses": losses}
        print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
