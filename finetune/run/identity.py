"""A job's identity: the settings and contents that decide what it learns.

It names the default run folder and decides whether a folder may be resumed, so a new key must not change the identity
of a job that does not use it.
"""

from __future__ import annotations

import re
from typing import Any

from finetune.common.files import digest
from finetune.config.keys import flatten
from finetune.config.schema import Config

WHOLE_WEIGHTS = "model.name (all of its weights)"
"""Format 1 knew a local model only by samples of its files. Those still name the folder, and this guards it."""

REWARDS = "reward.functions (content)"
TOOLS = "rollout.tools (content)"
TEACHER = "teacher.name (weights, tokenizer and prompt)"
OPTIONS_COLUMN = "data.template_options (from a column)"

# What may change when a run resumes. Paths are here because content, not location, identifies a job.
_NOT_IDENTITY = re.compile(
    r"description|strategy|hardware|cards|output|(eval|track|guards|launch|slurm)\..*"
    r"|model\.(name|revision|shape|trust_remote_code|chat_template)|data\.(path|eval_path|eval_split|mix)"
    r"|reward\.functions|teacher\.name|rollout\.(tools|tool_seconds)"
    r"|train\.(pack_tokens|recompute|offload_activations|share_prefix|kernels|save_every|save_minutes|keep_checkpoints)"
)
# Format 1 hashed these even at their defaults. The list is frozen: users' folders are named after it.
_FORMAT_1 = re.compile(
    r"method|precision|miniature|model\.new_tokens|lora\.(r|alpha|dropout|targets|rslora|dora)"
    r"|data\.(text|prompt|prompt_template|response|messages|system|encoding|delimiter|subset|split)"
    r"|data\.(eval_fraction|max_length|overlong|on_bad_row)"
    r"|train\.(epochs|max_steps|batch_size|lr|schedule|warmup|optimizer|weight_decay|max_grad_norm|router_loss|seed)"
)


def learning_settings(config: Config) -> dict[str, Any]:
    """Format 1's keys, and any later one that differs from its default."""
    defaults = _defaults()
    settings = {
        key: value
        for key, value in _flat(config).items()
        if not _NOT_IDENTITY.fullmatch(key) and (_FORMAT_1.fullmatch(key) or value != defaults[key])
    }
    # Where no row is too long, `error` is the job that `truncate` gives, which was the default.
    return settings | ({"data.overlong": "truncate"} if config.data.overlong == "error" else {})


def differences(stored: dict[str, Any], current: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each key on which two identities disagree, with both values. A key that one lacks stands at its default."""
    defaults = _defaults()
    values = {key: tuple(each.get(key, defaults.get(key)) for each in (stored, current)) for key in stored | current}
    if values["method"] == ("full", "full"):  # these keys do nothing there, and the run's own config omits them
        values = {key: pair for key, pair in values.items() if not key.startswith("lora.")}
    if WHOLE_WEIGHTS not in stored:
        values.pop(WHOLE_WEIGHTS, None)
    return {key: (there, here) for key, (there, here) in values.items() if there != here}


def folder_mark(identity: dict[str, Any]) -> str:
    return digest({key: value for key, value in identity.items() if key != WHOLE_WEIGHTS})[:8]


def job_id(identity: dict[str, Any]) -> str:
    is_full = identity["method"] == "full"
    return digest({key: value for key, value in identity.items() if not (is_full and key.startswith("lora."))})


def _defaults() -> dict[str, Any]:
    return _flat(Config())


def _flat(config: Config) -> dict[str, Any]:
    return flatten(config.model_dump(mode="json"), "")
