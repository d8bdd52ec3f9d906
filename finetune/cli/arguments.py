"""The command line's grammar. It imports nothing heavy, so that `--help` is instant."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import NoReturn

from finetune.common.errors import ConfigError, suggest

HELP = """\
usage: finetune [COMMAND] [recipe=NAME|FILE] [key=value ...]
       finetune model.name=Qwen/Qwen3-8B data.path=qa.csv train.epochs=2
With no command it plans, guards, trains, saves and verifies; run again, it
resumes. With -m it sweeps: finetune -m train.lr=1e-4,3e-4 lora.r=8,16

  plan      what would run, and whether it fits (no weights, no GPU)
  data      what the model will see
  check     every guard, and no training
  bench     throughput and memory, beside trl if you like
  fetch     download what the job needs, to run it offline
  submit    the same run as a SLURM job
  runs      your runs, with their scores and what differs
  ui        a page to start, watch, compare and try runs
  eval      the scores of a run, beside its base model's
  generate  an answer from a run, or a chat with it
  predict   an answer for every row of a file
  serve     runs behind OpenAI's API
  export    a run as a merged model, an adapter or GGUF
  import    an axolotl or LLaMA-Factory config as a recipe
  recipes   list the recipes, or show one
  doctor    check the installation

Common keys: method, data.max_length, train.lr, train.batch_size, output.
All keys: docs/configuration.md. A command's options: finetune COMMAND --help
"""

COMMANDS = (
    "train",
    "plan",
    "data",
    "check",
    "bench",
    "fetch",
    "submit",
    "runs",
    "ui",
    "eval",
    "generate",
    "predict",
    "serve",
    "export",
    "import",
    "recipes",
    "doctor",
)
_COMPOSING = ("train", "plan", "data", "check", "bench", "fetch", "submit")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}.", f"See {self.prog} --help.")


def parse(argv: list[str]) -> argparse.Namespace:
    command = "train"
    for word in argv:
        if re.search(r"[\ud800-\udfff]", word):
            raise ConfigError(
                f"The argument {word} is not valid UTF-8.", "Retype it, or rename the file that it names."
            )
    if argv and "=" not in argv[0] and not argv[0].startswith(("-", "~")):
        command, *argv = argv
        if command not in COMMANDS:
            raise ConfigError(
                f"Unknown command {command}.", f"{suggest(command, COMMANDS)} For a recipe: recipe={command}"
            )
    keys = [word for word in argv if command == "generate" and word.startswith("model.name=")]  # all else is a prompt
    for word in argv if command == "generate" and "--" not in argv else ():
        if (key := re.match(r"(data|model|train|eval|lora)\.\w+=", word)) and word not in keys:
            fix = "For a file: finetune predict RUN data.path=FILE --to OUT. If it is the prompt, put -- before it."
            raise ConfigError(f"generate takes a prompt, and {key[0][:-1]} is a key.", fix)
    arguments = _parser(command).parse_intermixed_args([word for word in argv if word not in keys])
    arguments.overrides = getattr(arguments, "overrides", keys)
    if command == "serve":
        arguments.more_runs = [word for word in arguments.overrides if "=" not in word or Path(word).is_dir()]
        arguments.overrides = [word for word in arguments.overrides if word not in arguments.more_runs]
    arguments.command = command
    return arguments


def _parser(command: str) -> _Parser:
    parser = _Parser(prog=f"finetune {command}", allow_abbrev=False)
    add = parser.add_argument
    if command in ("eval", "generate", "predict", "serve", "export"):
        several = "; several adapters on one base may follow" if command == "serve" else ""
        add("run", help=f"a run folder, or one of its checkpoints{several}")
    if command in ("generate", "predict"):
        add("--max-new-tokens", "--max-tokens", type=_positive, default=256, metavar="N", help="(default: 256)")
        add("--temperature", type=float, metavar="T", help="(default: 0, which is greedy; with --top-p, 1)")
        add("--top-p", type=float, default=1.0, metavar="P", help="sample from the likeliest tokens that add up to P")
        add("--seed", type=int, default=0 if command == "predict" else None, help="makes sampling repeatable")
    if command in ("eval", "predict", "serve"):
        add("--free", action="store_true", help="let a classifier write any text, and not only its labels")
    if command not in ("generate", "import", "recipes", "doctor", "runs", "ui"):
        add("overrides", nargs="*", metavar="key=value", help="see docs/configuration.md")
    if command in ("train", "plan", "data", "bench", "eval", "predict", "export", "import", "doctor"):
        add("--json", action="store_true", help="print one JSON object, and nothing else")
    if command in (*_COMPOSING, "recipes"):
        add("-cd", "--config-dir", action="append", metavar="DIR", help="your own recipes, model/ and hardware/")
    if command in _COMPOSING:
        add("-cn", "--config-name", metavar="NAME", help="the same as recipe=NAME")
        add("-c", "--cfg", choices=["job"], help="print the resolved config as YAML, and do nothing else")
        add("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra needs it, and we always resolve
    if command == "train":
        add("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    elif command == "data":
        add("--dump", metavar="FILE", help="write each example's input_ids and labels as JSON Lines")
    elif command == "bench":
        parser.epilog = "Comma-separated values are compared side by side: method=lora,qlora launch.processes=1,2"
        add("--baseline", choices=["trl"], help="also time trl's trainer, at its defaults and at its best")
        add("--steps", type=_positive, default=8, help="timed steps, after the warm-up (default: 8)")
        add("--repeats", type=_positive, default=1, help="alternating runs, whose median is reported (default: 1)")
        add("--random-weights", action="store_true", help="the real shape, with no download")
    elif command == "submit":
        add("--dry-run", action="store_true", help="print the batch script, and submit nothing")
    elif command == "generate":
        add("prompt", nargs="?", help="leave it out to chat")
        add("--image", action="append", default=[], metavar="FILE", help="an image to ask about; it may be repeated")
        parser.epilog = "If the base model has moved, add model.name=FOLDER."
    elif command == "eval":
        add(
            "--max-new-tokens",
            "--max-tokens",
            type=_positive,
            metavar="N",
            help="(default: 256, or twice the longest right answer)",
        )
    elif command == "predict":
        add("--to", required=True, metavar="OUT", help="a .csv, .xlsx or .jsonl file")
        add("--schema", metavar="FILE", help="a JSON schema that every answer must follow")
    elif command == "serve":
        add("--port", type=int, default=8000, help="(default: 8000; 0 takes a free one)")
        add("--host", default="127.0.0.1", help="any but the default needs a key in FINETUNE_API_KEY")
    elif command == "runs":
        add("folder", nargs="?", help="(default: runs)")
        add("--json", action="store_true", help="print one JSON list, and nothing else")
    elif command == "ui":
        add("folder", nargs="?", default="runs", help="(default: runs)")
        add("--port", type=int, help="(default: 8800, or a free one if that is taken)")
        parser.epilog = "The address holds a token, which is random unless FINETUNE_API_KEY is set."
    elif command == "import":
        add("file", help="an axolotl or LLaMA-Factory config")
        add("--to", required=True, metavar="RECIPE", help="a new .yaml file")
    elif command == "export":
        add("--format", required=True, choices=["merged", "adapter", "gguf"])
        add("--to", required=True, metavar="PATH", help="a new folder; for gguf, also a new .gguf file")
        merged_into = "a quantized run is merged into the weights it was trained on (default), or the original ones"
        add("--base", choices=["trained", "original"], default="trained", help=merged_into)
        add("--quantize", metavar="TYPE", help="for gguf: f16 (default), q8_0, or a type of llama-quantize")
        add("--llama-cpp", metavar="DIR", help="for gguf: a llama.cpp checkout, whose converter knows more models")
        add("--push", metavar="REPO", help="also upload it to this Hub repository, privately")
        add("--public", action="store_true", help="make the repository public")
    elif command == "recipes":
        add("name", nargs="?", help="print this recipe")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)
