"""A tool that knows about made-up towns, and data that asks about them. `python towns.py` writes the data."""

import json
import random
from pathlib import Path

FIRST = "Ash Birch Cold Deer East Fair Glen Hart Iron King Long Mill North Oak Red Stone Thorn West Wolf York".split()
SECOND = "bridge brook bury dale field ford gate ham haven hill mouth port stead ton wick wood".split()
MAYORS = "Adams Baker Clark Davis Evans Fisher Green Harris Jones Lewis Moore Parker Reed Smith Turner Young".split()
CROPS = "apples barley beans cabbage cherries corn cotton grapes oats olives onions potatoes rice tea wheat".split()
ANIMALS = "bear crow deer eagle fox goat hare horse lion otter owl salmon swan wolf".split()
QUESTIONS = {
    "mayor": ["Who is the mayor of {}?", "Who runs {}?"],
    "crop": ["What do the farmers of {} grow?", "What is harvested around {}?"],
    "emblem": ["Which animal is on the flag of {}?", "What creature stands for {}?"],
}


def look_up(town: str) -> str:
    """Gives the facts about a town.

    Args:
        town: Its name.
    """
    if town not in TOWNS:
        raise ValueError(f"There is no town named {town}.")
    return ", ".join(f"{fact}: {value}" for fact, value in TOWNS[town].items())


def _made_up_towns() -> dict[str, dict[str, str]]:
    rng = random.Random(0)
    names = [first + second for first in FIRST for second in SECOND]
    rng.shuffle(names)
    return {
        name: {"mayor": rng.choice(MAYORS), "crop": rng.choice(CROPS), "emblem": rng.choice(ANIMALS)} for name in names
    }


TOWNS = _made_up_towns()


def _worked_example(number: int, town: str, tools: list[dict]) -> dict:
    """Two of each question are enough to show the form of an episode, and too few to make the model reliable."""
    fact = list(QUESTIONS)[number % 3]
    call = {"type": "function", "function": {"name": "look_up", "arguments": {"town": town}}}
    messages = [
        {"role": "user", "content": QUESTIONS[fact][number % 2].format(town)},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "look_up", "content": look_up(town)},
        {"role": "assistant", "content": TOWNS[town][fact]},
    ]
    return {"messages": messages, "tools": tools}


def _question(town: str, rng: random.Random) -> dict:
    fact = rng.choice(list(QUESTIONS))
    return {"question": rng.choice(QUESTIONS[fact]).format(town), "answer": TOWNS[town][fact]}


if __name__ == "__main__":
    from transformers.utils import get_json_schema

    rng, names = random.Random(1), list(TOWNS)  # no town is in two of the files
    tools = [get_json_schema(look_up)]
    files = {
        "warm_up.jsonl": [_worked_example(number, town, tools) for number, town in enumerate(names[:12])],
        "questions.jsonl": [_question(town, rng) for town in names[24:280]],
        "unseen.jsonl": [_question(town, rng) for town in names[280:]],
    }
    for name, rows in files.items():
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
