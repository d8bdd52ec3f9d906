"""Each command calls one verb and prints its result."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from typing import Any

from rich.console import Console

from finetune import api
from finetune.config.keys import parse_overrides
from finetune.display import fields, printable


def run(arguments: Namespace) -> int:
    as_json = getattr(arguments, "json", False)
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        result = _COMMANDS[arguments.command](arguments)
    if result is not None and as_json:
        fields = result.summary if hasattr(result, "summary") else json.loads(result.model_dump_json())
        print(json.dumps(fields))  # in ASCII, which every locale can carry
    elif result is not None:
        Console(width=None if sys.stdout.isatty() else 120).print(result)
    return int(getattr(result, "exit_code", 0))


def _train(arguments: Namespace) -> Any:
    if arguments.multirun:
        from finetune.config.sweep import split_sweep

        fixed, swept = split_sweep(arguments.overrides)
        return api.sweep(over=swept, overrides=fixed)
    result = api.train(overrides=parse_overrides(arguments.overrides))
    return result if arguments.json else None


def _check(arguments: Namespace) -> None:
    api.check(overrides=parse_overrides(arguments.overrides))


def _data(arguments: Namespace) -> Any:
    return api.data(
        overrides=parse_overrides(arguments.overrides), dump=arguments.dump, show=0 if arguments.json else 3
    )


def _bench(arguments: Namespace) -> Any:
    from finetune.config.sweep import split_sweep

    fixed, compared = split_sweep(arguments.overrides)
    options = {name: getattr(arguments, name) for name in ("baseline", "steps", "repeats", "random_weights")}
    return api.bench(overrides=fixed, compare=compared, **options)


def _fetch(arguments: Namespace) -> None:
    api.fetch(overrides=parse_overrides(arguments.overrides))
    print("All that this job needs is in the cache. It now runs with HF_HUB_OFFLINE=1.")


def _submit(arguments: Namespace) -> Any:
    submission = api.submit(overrides=parse_overrides(arguments.overrides), dry_run=arguments.dry_run)
    if not arguments.dry_run:
        return submission
    print(submission.script, end="")
    return None


def _generate(arguments: Namespace) -> None:
    from finetune.infer.run import Run, existing_folder

    folder = existing_folder(Run(arguments.run))
    from finetune.infer.tuned import Tuned

    tuned, messages = Tuned(folder), list[dict[str, Any]]()
    model = tuned.load()
    for prompt in _typed_prompts() if arguments.prompt is None else [arguments.prompt]:
        messages.append({"role": "user", "content": prompt})
        answer = tuned.answer(
            model, messages, arguments.max_new_tokens, lambda text: print(printable(text), end="", flush=True)
        )
        messages.append({"role": "assistant", "content": answer})
        print()


def _typed_prompts() -> Iterator[str]:
    if sys.stdin.isatty():
        print("Ctrl-D ends the chat.")
    try:
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
    except EOFError:
        return


def _export(arguments: Namespace) -> Any:
    return api.export(
        arguments.run, **{name: getattr(arguments, name) for name in ("format", "to", "quantize", "push", "public")}
    )


def _recipes(arguments: Namespace) -> Any:
    if arguments.name is None:
        return fields(api.recipes().items())
    from finetune.config.recipes import find

    print(find(arguments.name).read_text(encoding="utf-8", errors="replace"), end="")
    return None


_COMMANDS: dict[str, Callable[[Namespace], Any]] = {
    "train": _train,
    "plan": lambda arguments: api.plan(overrides=parse_overrides(arguments.overrides)),
    "data": _data,
    "check": _check,
    "bench": _bench,
    "fetch": _fetch,
    "submit": _submit,
    "eval": lambda arguments: api.eval(arguments.run, overrides=parse_overrides(arguments.overrides)),
    "generate": _generate,
    "export": _export,
    "recipes": _recipes,
    "doctor": lambda _: api.doctor(),
}
