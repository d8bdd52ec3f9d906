"""Damage every stored file in every way, and see what each verb does: python scripts/damage_sweep.py [SEED] [KIND]

Each file of a stopped and of a finished run, of their base and of their cache is deleted, cut in half, or has one byte
changed. Resuming, `eval`, `generate` and `export` must then give the undamaged result, or refuse with exit 2.
The log of samples cannot be rebuilt, so for it the right result is the same training.
KIND is lora, qlora, full, dpo or grpo.
"""

import gc
import io
import os
import random
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack, chdir, redirect_stdout
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parent.parent))

import finetune
from finetune.common.files import file_digest
from finetune.messages.events import Mailbox
from tests.support import grpo, pairs, run_inline, settings, steps_of, tiny, write_csv

DAMAGES = ("deleted", "cut", "changed")
VERBS = ("resume", "eval", "generate", "export")


def damage(path, how, rng):
    content = bytearray(path.read_bytes())
    if how == "deleted":
        return path.unlink()
    if how == "changed":  # a digit for a digit, where there is one: such a file still parses
        digits = (
            []
            if path.suffix in (".safetensors", ".npz", "")
            else [i for i, byte in enumerate(content) if 48 <= byte <= 57]
        )
        content[rng.choice(digits) if digits else rng.randrange(len(content))] ^= 1
    return path.write_bytes(content if how == "changed" else content[: len(content) // 2])


class Project:
    """A folder with a base, a cache, a stopped run and a finished one. Each case works on a fresh copy."""

    def __init__(self, root, kind="lora"):
        self.clean, self.work = root / "clean", root / "work"
        extras = {"data__eval_fraction": 0.2, "train__save_every": 1, "guards__skip": "rehearsal"}
        self.keys = settings(model__name="base", eval__every=1, eval__keep_best=True, **extras)
        self.keys["data.system"] = "Answer in 12 words."
        shutil.copytree(tiny(), self.work / "base")
        if kind == "dpo":
            rows = [{"prompt": row["prompt"], "chosen": row["response"], "rejected": "no"} for row in pairs()]
            self.keys |= {"objective": kind, "data.path": str(write_csv(root / "pairs.csv", rows))}
        else:
            self.keys |= grpo(rollout__kl=0.1) if kind == "grpo" else {"method": kind}
        with self._inside():
            stop = lambda _: 15 * (len(steps_of(finetune.Run("stopped").metrics)) == 3)  # noqa: E731
            with patch.object(Mailbox, "stop_requested", stop):
                self._outcome("resume", "stopped")
            self.expected = {verb: self._outcome(verb, "finished") for verb in VERBS}
            shutil.rmtree("exported")
        shutil.copytree(self.work, self.clean)

    def cases(self):
        """A stopped run has no model, and the verbs that read one leave checkpoints and the cache alone."""
        for path in sorted(self.clean.rglob("*")):
            name = path.relative_to(self.clean)
            if path.is_file() and path.stat().st_size and "eval" not in name.parts:
                run = name.parts[0] if name.parts[0] in ("stopped", "finished") else None
                for verb in ("resume",) if name.parts[0] == "cache" else VERBS:
                    yield from (
                        (name, how, verb, run or ("stopped" if verb == "resume" else "finished")) for how in DAMAGES
                    )

    def try_case(self, name, how, verb, run, seed):
        """`right`, `refused`, or what went wrong."""
        shutil.rmtree(self.work)
        shutil.copytree(self.clean, self.work)
        damage(self.work / name, how, random.Random(f"{seed} {name}"))
        with self._inside():
            try:
                found = self._outcome(verb, run)
            except Exception:
                return "traceback: " + traceback.format_exc(limit=-3)
        if isinstance(found, finetune.FinetuneError):
            return "refused" if found.exit_code == 2 and found.fix else f"exit {found.exit_code}: {found}"
        expected = self.expected[verb]
        if verb == "resume" and name.name == "rollouts.jsonl":
            found, expected = found[:-1], expected[:-1]
        return "right" if found == expected else f"wrong: {found} is not {expected}"

    def _inside(self):
        stack = ExitStack()
        stack.enter_context(chdir(self.work))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(patch.dict(os.environ, FINETUNE_CACHE=str(self.work / "cache")))
        stack.enter_context(patch("finetune.launch.session.run_ranks", run_inline))
        stack.enter_context(patch("finetune.prepare.pipeline.measured_rates", lambda *_: None))
        return stack

    def _outcome(self, verb, run):
        try:
            if verb == "eval":
                return finetune.eval(run).model_dump(exclude={"predictions", "notes"})
            if verb == "generate":
                return finetune.generate(run, "the sea", max_new_tokens=8)
            if verb == "export":
                return self._digests(finetune.export(run, format="merged", to="exported").path)
            done = finetune.train(overrides=self.keys | {"output": run})
            done.plan, done._folder.held_out()
            samples = [file_digest(path) for path in Path(run).glob("rollouts.jsonl")]
            return steps_of(done.metrics), done.summary["saved_step"], self._digests(done.model_path), samples
        except finetune.FinetuneError as error:
            return error

    @staticmethod
    def _digests(folder):
        """The card is the user's to edit, and the adapter's settings are checked through the merged export."""
        skipped = ("README.md", "finetune.json", "adapter_config.json")
        return {path.name: file_digest(path) for path in folder.iterdir() if path.name not in skipped}


if __name__ == "__main__":
    seed, counts = int(sys.argv[1]) if len(sys.argv) > 1 else 0, Counter()
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch), *sys.argv[2:3])
        gc.freeze()
        for case in project.cases():
            outcome = project.try_case(*case, seed)
            counts[case[2], outcome.partition(":")[0]] += 1
            if outcome not in ("right", "refused"):
                print(*case, outcome[:600], flush=True)
    for (verb, outcome), count in sorted(counts.items()):
        print(f"{verb:9}{outcome:10}{count:5}")
    sys.exit(any(outcome not in ("right", "refused") for _, outcome in counts))
