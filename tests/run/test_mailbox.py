import json
from pathlib import Path

from finetune.common.findings import Finding
from finetune.messages import events
from finetune.messages.events import Mailbox
from tests.run.running import train


def test_events_arrive_typed_whole_and_once():
    rank, parent = Mailbox(Path(), "rank-1"), Mailbox(Path())
    sent = [
        events.Warned(Finding("dtypes", "What.", "two\nlines", "Fix.", False), sender="rank-1"),
        events.Metrics({"step": 1, "loss": None, "lr": 0.5}, sender="rank-1"),
        events.Crashed("OSError", "a file name that is not UTF-8: \udcff", sender="rank-1"),
    ]
    for event in sent:
        rank.post(event)
    with Path("rank-1.events").open("a") as file:
        file.write('{"time": 0, "event": "Noted", "sender": "rank-1", ')
    assert parent.collect() == sent and parent.collect() == []
    with Path("rank-1.events").open("a") as file:
        file.write('"text": "late"}\n')
    assert parent.collect() == [events.Noted("late", sender="rank-1")]


def test_a_run_keeps_its_events(inline):
    run = train(train__max_steps=2)
    lines = [json.loads(line) for line in (run.path / "logs/events.jsonl").read_text().splitlines()]
    assert [line["phase"] for line in lines if line["event"] == "Entered"][-2:] == ["training", "saving"]
    assert [line["line"] for line in lines if line["event"] == "Metrics"] == run.metrics
