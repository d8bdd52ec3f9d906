"""Loss and exact match of a tuned model beside its base."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from rich.progress import track

from finetune.data.corpus import prepare_data
from finetune.data.examples import Example
from finetune.data.packs import pack_all
from finetune.display import Terminal
from finetune.errors import ConfigError, DataError, UsageError
from finetune.files import digest, write_text
from finetune.findings import enforce
from finetune.guards.proof import probe_examples, prove_fast_paths
from finetune.hub import ModelFiles
from finetune.infer.preferences import judge, token_scores
from finetune.infer.scores import Evaluation
from finetune.infer.tuned import Tuned
from finetune.model.families.structure import find_blocks
from finetune.model.generate import complete
from finetune.model.network import Network
from finetune.model.probe import observe
from finetune.objectives.choose import objective_for
from finetune.plan.attention import attention_kernel
from finetune.plan.schema import INFERENCE_KERNELS

_EXAMPLES_PER_PASS = 64
_TOKENS_PER_BATCH = 16384
# Room for an answer to run past its reference, so that a longer one is seen to be wrong.
_SLACK_TOKENS = 8
_QUIET_SECONDS = 20
_JUDGED = ("loss", "accuracy", "margin")


def evaluate(tuned: Tuned, overrides: Mapping[str, Any]) -> Evaluation:
    examples, notes, name = _examples(tuned, {key: value for key, value in overrides.items() if key != "model.name"})
    tuned.base_files()  # so that a wrong base is refused before any work
    if tuned.config.objective != "sft":
        return Evaluation(examples=len(examples), predictions=None, notes=notes, **_judged(tuned, examples))
    pairs = [example.last_answer() for example in examples] if tuned.saved.is_chat else []
    expected = [_text(tuned, answer) for _, answer in pairs]
    scores: dict[str, Any] = {}
    answers: dict[str, list[str]] = {}
    for prefix in ("", "base_"):
        with tuned.loaded(tuned=not prefix) as model:
            loss, answers[prefix] = _score(tuned, model, examples, pairs, "Base" if prefix else "Tuned")
        matches = sum(found == wanted for found, wanted in zip(answers[prefix], expected, strict=True))
        scores |= {
            f"{prefix}loss": loss if math.isfinite(loss) else None,
            f"{prefix}perplexity": math.exp(loss) if loss < 700 else None,
            f"{prefix}exact_match": matches / len(pairs) if pairs else None,
        }
    path = tuned.folder.path / "eval" / f"{name}.jsonl" if pairs else None
    if path:
        rows = zip(examples, pairs, expected, answers[""], answers["base_"], strict=True)
        lines = (
            {"source": example.origin, "prompt": _text(tuned, prompt), "expected": wanted, "prediction": found,
             "base_prediction": base, "correct": found == wanted}
            for example, (prompt, _), wanted, found, base in rows
        )  # fmt: skip
        text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        try:
            write_text(path, text)
        except OSError as error:
            notes, path = (*notes, f"The predictions could not be written to {path.parent}: {error.strerror}."), None
    return Evaluation(examples=len(examples), predictions=path, notes=notes, **scores)


def _examples(tuned: Tuned, overrides: Mapping[str, Any]) -> tuple[list[Example], tuple[str, ...], str]:
    if foreign := [key for key in overrides if not key.startswith("data.")]:
        raise ConfigError(f"{foreign[0]} has no effect on an evaluation.", "Only data.* keys and model.name apply.")
    if "data.path" not in overrides:
        if overrides:
            raise ConfigError(f"{next(iter(overrides))} does not apply to the held-out split.", "Add data.path=FILE.")
        if not (examples := tuned.folder.held_out()):
            raise UsageError("This run held no data out.", "Name a file to evaluate on: data.path=FILE.")
        return examples, (), "held-out"
    own = {"data.eval_path": None, "data.eval_fraction": 0, "eval.patience": None, "eval.keep_best": False}
    saved_tokenizer = {"model.chat_template": None, "model.new_tokens": ()}
    config = tuned.folder.config({**own, **saved_tokenizer, **overrides})
    length = tuned.plan.workload.max_length if config.data.max_length == "auto" else config.data.max_length
    data = prepare_data(
        config, ModelFiles(str(tuned.folder.model), tuned.folder.model), length, tuned.plan.facts.context
    )
    enforce(data.report.findings, config.guards.skip, DataError)
    if data.report.kind == "chat" and not tuned.saved.is_chat:
        raise DataError("This model was trained on plain text, not on conversations.", "Add data.text=COLUMN.")
    name = f"{Path(config.data.path or '').stem.strip('*.')}-{digest(data.corpus.train[0].cache.name)[:6]}"
    return list(data.corpus.everything()), data.report.notes, name


def _judged(tuned: Tuned, examples: list[Example]) -> dict[str, Any]:
    objective, size = objective_for(tuned.config, tuned.plan.workload.max_length), tuned.config.train.batch_size
    batches = [examples[start : start + size] for start in range(0, len(examples), size)]
    rows = [*examples, *(each for batch in batches for each in objective.scored_first(batch))]
    groups = [rows[start : start + _EXAMPLES_PER_PASS] for start in range(0, len(rows), _EXAMPLES_PER_PASS)]
    found: dict[str, Any] = dict.fromkeys(("perplexity", "exact_match", "base_perplexity", "base_exact_match"))
    for prefix in ("base_", ""):
        with tuned.loaded(tuned=not prefix, as_started=bool(prefix)) as model:
            network, scores = _network(tuned, model, examples), dict[int, torch.Tensor]()
            for group in _shown(groups, "Start" if prefix else "Tuned"):
                scores |= token_scores(network, group)
        objective.reference = objective.reference or {key: tokens.sum().item() for key, tokens in scores.items()}
        judged = judge(objective, batches, scores)
        found |= {prefix + name: judged[name] if math.isfinite(judged[name]) else None for name in _JUDGED}
    return found


@torch.no_grad()
def _network(tuned: Tuned, model: Any, examples: list[Example]) -> Network:
    # A stored plan may be for the language model alone, whose blocks have another path.
    facts = tuned.plan.facts.replace(
        blocks=find_blocks(model.get_base_model() if hasattr(model, "peft_config") else model)
    )
    kernel = attention_kernel(facts, tuned.hardware, tuned.precision)
    execution = tuned.plan.execution.with_kernels(INFERENCE_KERNELS).replace(recompute=0, attention=kernel)
    if facts.rope_threshold and max(len(each.ids) for row in examples for each in row.sequences) > facts.rope_threshold:
        execution = execution.replace(share_prefix=False)
    network = Network(model, facts, execution, tuned.device)
    network.calibrate(network)
    probe = probe_examples(examples[0], facts.context)
    list(prove_fast_paths(network, lambda packs, _: observe(network, network, packs), probe, tuned.precision.compute))
    return network.eval()


@torch.no_grad()
def _score(
    tuned: Tuned, model: Any, examples: list[Example], pairs: list[tuple[list[int], list[int]]], label: str
) -> tuple[float, list[str]]:
    network = _network(tuned, model, examples)
    groups = [examples[start : start + _EXAMPLES_PER_PASS] for start in range(0, len(examples), _EXAMPLES_PER_PASS)]
    packs = (pack for group in _shown(groups, f"{label}: loss") for pack in pack_all(group, network.execution.packing))
    loss = sum(network(pack).loss.item() for pack in packs) / sum(example.supervised_tokens for example in examples)

    network.configure(network.execution.replace(attention="model"))
    answers = [""] * len(pairs)
    for batch in _shown(list(_batches(pairs)), f"{label}: answers"):
        limit = max(len(pairs[index][1]) for index in batch) + _SLACK_TOKENS
        completions = complete(model, [pairs[index][0] for index in batch], list(tuned.saved.stop_ids), limit)
        for index, ids in zip(batch, completions, strict=True):
            answers[index] = _text(tuned, ids)
    return loss, answers


def _batches(pairs: list[tuple[list[int], list[int]]]) -> Iterator[list[int]]:
    """Of similar length, so that little is padding."""
    order = sorted(range(len(pairs)), key=lambda index: -sum(map(len, pairs[index])))
    while order:
        size = min(max(_TOKENS_PER_BATCH // sum(map(len, pairs[order[0]])), 1), _EXAMPLES_PER_PASS)
        yield order[:size]
        del order[:size]


def _shown(items: list[Any], label: str) -> Iterator[Any]:
    """With a bar on a terminal; elsewhere with a plain line now and then, so that a log shows life."""
    console, spoke = Terminal(stderr=True), time.monotonic()
    for done, item in enumerate(track(items, label, console=console, transient=True, disable=not console.is_terminal)):
        if not console.is_terminal and time.monotonic() - spoke >= _QUIET_SECONDS:
            console.print(f"{label}, batch {done + 1} of {len(items)}", highlight=False)
            spoke = time.monotonic()
        yield item


def _text(tuned: Tuned, ids: list[int]) -> str:
    ids = ids[:-1] if ids and ids[-1] in tuned.saved.stop_ids else ids
    return str(tuned.tokenizer.decode(ids, skip_special_tokens=True)).strip()
