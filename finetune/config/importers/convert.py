"""`finetune import`: tell which tool a config is for, convert it, and write the recipe with its account."""

from __future__ import annotations

import os
import textwrap
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from finetune.common.errors import ConfigError, UsageError, printable
from finetune.common.files import expanded, write_text
from finetune.config.compose import explained
from finetune.config.importers import axolotl, llama_factory
from finetune.config.importers.account import Account, Imported
from finetune.config.keys import OTHER_TOOLS, all_keys, nest
from finetune.config.recipes import bounded_yaml
from finetune.config.schema import Config

# Said even at their defaults, since a reader looks for them.
_ALWAYS = ("method", "model.name", "train.batch_size")


def import_config(config: str | os.PathLike[str], to: str | os.PathLike[str]) -> Imported:
    source, target = expanded(config), expanded(to)
    if os.path.lexists(target):
        raise UsageError(f"{target} exists.", "Choose another name for --to.")
    account = Account(_read(source))
    if not (tool := next((name for key, name in OTHER_TOOLS.items() if account.has(key)), None)):
        raise ConfigError(
            f"{source} is neither an axolotl nor a LLaMA-Factory config.", "It needs base_model or model_name_or_path."
        )
    try:
        axolotl.convert(account) if tool == "axolotl" else llama_factory.convert(account, source)
        recipe = {
            key: value
            for key, value in account.recipe.items()
            if value is not None and (key in _ALWAYS or value != all_keys()[key].default)
        }
        tree = nest({key: recipe[key] for key in all_keys() if key in recipe})
        Config.model_validate(tree)
    except ValidationError as error:
        raise explained(error) from None
    except (ValueError, TypeError, OverflowError) as error:
        raise ConfigError(
            f"{source} has a value of the wrong kind.", f"Check that {tool} runs it.", str(error)
        ) from None
    result = Imported(
        path=target,
        tool=tool,
        carried=account.carried,
        defaults={key: value for key, value in account.defaults.items() if key in recipe},
        dropped=account.dropped,
        changed=account.changed,
        batch_size=account.batch_size,
    )
    body = yaml.safe_dump(
        {"description": f"Imported from {tool}'s {source.name}", **tree}, sort_keys=False, allow_unicode=True
    )
    comments = (
        line
        for label, text in result.rows()
        for line in textwrap.wrap(printable(" ".join(f"{label}: {text}".split())), 116, subsequent_indent="  ")
    )
    write_text(target, body + "\n" + "".join(f"# {line}\n" for line in comments))
    return result


def _read(path: Path) -> dict[Any, Any]:
    try:
        tree = yaml.safe_load(bounded_yaml(path))
    except OSError as error:
        raise ConfigError(f"{path} cannot be read.", "Check the path.", error.strerror or "") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path} is not valid YAML.", "Mend it, and save it as UTF-8.", str(error)) from None
    return tree if isinstance(tree, dict) else {}
