"""Do a run's exports answer as the run does? python scripts/export_agreement.py RUN PROMPTS [DTYPE]

PROMPTS is JSON Lines with a `prompt` in each. They are answered greedily by `predict`, by stock transformers from the
merged export, and by llama-server from the GGUF file. The last two are given only the user's turn.
DTYPE is what transformers computes in; by default it is that of the run, as for `predict`.
"""

import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import finetune
from finetune.model.weights.quantized import TORCH
from scripts.triton_job import multiplying_in_fp32
from tests.exporters.test_export import llama_server

TOKENS = 24
LEAST_AGREEING, MOST_MOVED = 0.95, 0.03


def by_transformers(dtype, folder, chats):
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=TORCH[dtype])
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    with multiplying_in_fp32():
        written = model.generate(**inputs, max_new_tokens=TOKENS)[:, inputs["input_ids"].shape[1] :]
    return tokenizer.batch_decode(written, skip_special_tokens=True)


def by_llama_cpp(file, chats):
    with llama_server(file) as post:
        answers = [post("v1/chat/completions", messages=chat, max_tokens=TOKENS) for chat in chats]
    return [answer["choices"][0]["message"]["content"] for answer in answers]


def main(run, prompts, dtype=None):
    dtype = dtype or finetune.Run(run).plan.precision.compute
    lines = finetune.predict(run, data=prompts, to="ours.jsonl", max_new_tokens=TOKENS, quiet=True).path.read_text()
    rows = [json.loads(line) for line in lines.splitlines()]
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    print(*(f"{row['prompt']!r} → {row['prediction']!r}" for row in rows[:3]), sep="\n")
    has_passed = True
    for form, to, answer in (
        ("merged", "merged", partial(by_transformers, dtype)),
        ("gguf", "model.gguf", by_llama_cpp),
    ):
        export = finetune.export(run, format=form, to=to)
        answers = answer(export.path, chats)
        same = sum(row["prediction"] == text.strip() for row, text in zip(rows, answers, strict=True))
        print(f"{form}: {same} of {len(rows)} answers are the same;", "; ".join(export.checks()), flush=True)
        has_passed &= same >= LEAST_AGREEING * len(rows) and export.difference < MOST_MOVED
    return has_passed


if __name__ == "__main__":
    paths = [Path(argument).absolute() for argument in sys.argv[1:3]]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        sys.exit(not main(*paths, *sys.argv[3:]))
