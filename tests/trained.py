"""Finished runs, for the tests of what comes after training."""

import finetune
from tests.support import settings, write_csv

FACTS = [{"q": "What is the sea?", "a": "blue water"}, {"q": "Name a city.", "a": "Paris"}]


def train(kind="llama", **overrides):
    defaults = {"output": "run", "train__lr": 5e-3, "guards__skip": "rehearsal"}  # it has tests of its own
    return finetune.train(overrides=settings(kind, **defaults | overrides), quiet=True)


def memorised(kind="llama", **overrides):
    keys = {"data__path": write_csv("facts.csv", FACTS), "data__system": "Be {{ brief }}.", "train__max_steps": 40}
    return train(kind, **keys | {"model__chat_template": "chatml", "train__lr": 1e-2} | overrides)
