"""`finetune predict` beside batched `transformers.generate` with stock peft, on one run and one file.

python scripts/predict_speed.py RUN FILE [REPEATS]. Each side is a whole process, and they alternate. generate gets the
same prompts, sorted by length, at the batch size that is fastest on a sample of them. Answers are limited to 32
tokens, since one that rambles would hold up its whole batch there.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES, SAMPLE, NEW_TOKENS = (32, 64, 128), 128, 32


def by_transformers(run, file, size):
    """With size 0, prints the best size; otherwise the answers."""
    import torch

    from finetune.inference.run import Run, existing_folder
    from finetune.inference.tuned import Tuned
    from finetune.prediction.questions import Questions

    tuned = Tuned(existing_folder(Run(run)))
    model, tokenizer = tuned.load(), tuned.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = [tuned.prompt(*row.prompt) for row in Questions(tuned.folder, {"data.path": file}) if row.prompt]

    @torch.inference_mode()
    def answer(prompts, size):
        order, answers = sorted(range(len(prompts)), key=lambda row: len(prompts[row])), [""] * len(prompts)
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            options = {"padding": True, "padding_side": "left", "add_special_tokens": False, "return_tensors": "pt"}
            batch = tokenizer([prompts[row] for row in rows], **options).to(model.device)
            output = model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False)
            for row, ids in zip(rows, output[:, batch.input_ids.shape[1] :], strict=True):
                answers[row] = tokenizer.decode(ids, skip_special_tokens=True).strip()
        return answers

    def seconds(size):
        started = time.perf_counter()
        answer(sorted(prompts, key=len)[len(prompts) // 2 :][:SAMPLE], size)
        return time.perf_counter() - started

    print(json.dumps(answer(prompts, size) if size else min(SIZES, key=seconds)))


def timed(*words):
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True, text=True)
    return time.perf_counter() - started, done.stdout.splitlines()[-1]


def main(run, file, repeats=1):
    size, ratios = timed(__file__, "--transformers", run, file, 0)[1], []
    for _ in range(int(repeats)):
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "out.jsonl")
            ours, _ = timed(
                "-m", "finetune", "predict", run, f"data.path={file}", "--to", out, "--max-new-tokens", NEW_TOKENS
            )
            found = [json.loads(line)["prediction"] for line in out.open(encoding="utf-8")]
        print(f"predict {ours:.0f} s", flush=True)
        theirs, answers = timed(__file__, "--transformers", run, file, size)
        same = statistics.fmean(one == other for one, other in zip(found, json.loads(answers), strict=True))
        print(f"generate {theirs:.0f} s at {size} a batch; {same:.1%} of the answers are equal")
        ratios.append(theirs / ours)
    print(f"median ratio {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    if sys.argv[1] == "--transformers":
        by_transformers(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        main(*sys.argv[1:])
