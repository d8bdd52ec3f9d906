"""Each command calls one verb and prints its result."""

from __future__ import annotations

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from typing import Any

import yaml

from finetune import api
from finetune.common.display import Terminal, fields, say
from finetune.common.errors import ConfigError
from finetune.config.keys import SEARCH_PATH, parse_overrides


def run(arguments: Namespace) -> int:
    if getattr(arguments, "cfg", None):
        return _print_config(arguments)
    as_json = getattr(arguments, "json", False)
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        result = _COMMANDS[arguments.command](arguments)
    if result is not None and as_json:
        say(json.dumps(_as_plain(result)))  # in ASCII, which every locale can carry
    elif result is not None:
        Terminal(width=None if sys.stdout.isatty() else 120).print(result, crop=False)
    return int(getattr(result, "exit_code", 0))


def _as_plain(result: Any) -> Any:
    if isinstance(result, list):
        return result
    return result.summary if hasattr(result, "summary") else json.loads(result.model_dump_json())


def _overrides(arguments: Namespace) -> dict[str, Any]:
    return _from_flags(arguments) | parse_overrides(arguments.overrides)


def _sweep(arguments: Namespace) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The fixed overrides, and the values of each swept key."""
    from finetune.config.sweep import split_sweep

    fixed, swept = split_sweep(arguments.overrides)
    return _from_flags(arguments) | fixed, swept


def _from_flags(arguments: Namespace) -> dict[str, Any]:
    """Hydra's flags, as the overrides that say the same."""
    folders, name = getattr(arguments, "config_dir", None), getattr(arguments, "config_name", None)
    if name and any(word.lstrip("+").startswith("recipe=") for word in arguments.overrides):
        raise ConfigError("--config-name and recipe= both name the recipe.", "Keep one.")
    return {key: value for key, value in ((SEARCH_PATH, folders), ("recipe", name)) if value}


def _print_config(arguments: Namespace) -> int:
    from finetune.config.compose import compose

    if getattr(arguments, "multirun", False):
        raise ConfigError("--cfg prints one job, and -m makes several.", "Leave out -m, and give one value a key.")
    config = compose(None, _overrides(arguments))
    for note in config.notes:
        say(f"Note: {note}", stderr=True)
    is_unicode = (sys.stdout.encoding or "").lower().startswith("utf")  # else escapes keep the text exact
    say(yaml.safe_dump(config.as_recipe(), sort_keys=False, allow_unicode=is_unicode), end="")
    return 0


def _train(arguments: Namespace) -> Any:
    if arguments.multirun:
        fixed, swept = _sweep(arguments)
        return api.sweep(over=swept, overrides=fixed)
    result = api.train(overrides=_overrides(arguments))
    return result if arguments.json else None


def _check(arguments: Namespace) -> None:
    api.check(overrides=_overrides(arguments))


def _data(arguments: Namespace) -> Any:
    return api.data(overrides=_overrides(arguments), dump=arguments.dump, show=0 if arguments.json else 3)


def _bench(arguments: Namespace) -> Any:

    fixed, compared = _sweep(arguments)
    options = {name: getattr(arguments, name) for name in ("baseline", "steps", "repeats", "random_weights")}
    return api.bench(overrides=fixed, compare=compared, **options)


def _fetch(arguments: Namespace) -> None:
    api.fetch(overrides=_overrides(arguments))
    say("All that this job needs is in the cache. It now runs with HF_HUB_OFFLINE=1.")


def _submit(arguments: Namespace) -> Any:
    submission = api.submit(overrides=_overrides(arguments), dry_run=arguments.dry_run)
    if not arguments.dry_run:
        return submission
    say(submission.script, end="")
    return None


def _decoding(arguments: Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("max_new_tokens", "temperature", "top_p", "seed")}


def _generate(arguments: Namespace) -> None:
    from finetune.inference.options import Decoding
    from finetune.inference.run import Run, existing_folder

    decoding, given = Decoding.of(**_decoding(arguments)), _overrides(arguments)
    folder = existing_folder(Run(arguments.run), given)
    from finetune.inference.chat import chat
    from finetune.inference.tuned import Tuned

    tuned, prompt = Tuned(folder, given), arguments.prompt
    if prompt is None and arguments.image and tuned.saved.vision:
        prompt = tuned.saved.vision.usual_prompt
    chat(tuned, _typed_prompts() if prompt is None else [prompt], decoding, arguments.image)


def _serve(arguments: Namespace) -> None:
    # On a CPU each token reads all of the weights, which is faster from huge pages. torch reads this as it starts.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    overrides = _overrides(arguments)
    api.serve(
        arguments.run,
        *arguments.more_runs,
        host=arguments.host,
        port=arguments.port,
        free=arguments.free,
        overrides=overrides,
    )


def _ui(arguments: Namespace) -> None:
    api.ui(arguments.folder, port=arguments.port)


def _typed_prompts() -> Iterator[str]:
    if sys.stdin.isatty():
        say("Ctrl-D ends the chat.")
    try:
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
    except EOFError:
        return


def _export(arguments: Namespace) -> Any:
    return api.export(
        arguments.run,
        overrides=_overrides(arguments),
        **{
            name: getattr(arguments, name)
            for name in ("format", "to", "base", "quantize", "push", "public", "llama_cpp")
        },
    )


def _recipes(arguments: Namespace) -> Any:
    if arguments.name is None:
        return fields(api.recipes(arguments.config_dir).items())
    from finetune.config.recipes import SearchPath

    path = SearchPath.of(arguments.config_dir).find_recipe(arguments.name)
    say(path.read_text(encoding="utf-8", errors="replace"), end="")
    return None


_COMMANDS: dict[str, Callable[[Namespace], Any]] = {
    "train": _train,
    "plan": lambda arguments: api.plan(overrides=_overrides(arguments)),
    "data": _data,
    "check": _check,
    "bench": _bench,
    "fetch": _fetch,
    "submit": _submit,
    "eval": lambda arguments: api.eval(
        arguments.run, overrides=_overrides(arguments), max_new_tokens=arguments.max_new_tokens, free=arguments.free
    ),
    "predict": lambda arguments: api.predict(
        arguments.run,
        to=arguments.to,
        overrides=_overrides(arguments),
        free=arguments.free,
        schema=arguments.schema,
        **_decoding(arguments),
    ),
    "serve": _serve,
    "runs": lambda arguments: api.runs(arguments.folder),
    "ui": _ui,
    "import": lambda arguments: api.import_recipe(arguments.file, to=arguments.to),
    "generate": _generate,
    "export": _export,
    "recipes": _recipes,
    "doctor": lambda _: api.doctor(),
}
