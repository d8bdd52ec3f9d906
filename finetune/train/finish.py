"""Save the model and read it back. Once it is saved, only a verdict that it is wrong takes it away."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from finetune.data.packs import Pack, make_pack
from finetune.data.tokens.chat import MARK, ChatFormat
from finetune.data.tokens.tokenizer import load_tokenizer
from finetune.display import say
from finetune.errors import GuardError
from finetune.files import atomic, redact, remove
from finetune.findings import Finding
from finetune.guards.proof import own_code, probe_examples
from finetune.guards.saved import check_files, check_keys, check_outputs
from finetune.model.build import load_saved, release
from finetune.model.generate import complete
from finetune.model.network import Network
from finetune.model.probe import Outputs, observe
from finetune.model.save import write_model
from finetune.model.weights.load import Keys
from finetune.plan.hardware import GIB
from finetune.plan.precision import BYTES
from finetune.plan.schema import INFERENCE_KERNELS, Execution
from finetune.plan.sizes import whole_weights_bytes
from finetune.run import events
from finetune.run.model_card import describe_model
from finetune.train.context import Context
from finetune.train.engines.base import Engine
from finetune.train.model_folder import replacing

_SAMPLE_TOKENS = 48
_TEXT_PROMPT_TOKENS = 24


def finish(context: Context, engine: Engine) -> None:
    job, plan, network = context.job, context.plan, engine.network
    probe = [
        make_pack([each]) for each in probe_examples(replace(context.examples[0], rejected=None), plan.facts.context)
    ]
    execution, trusted = network.execution, job.config.model.trust_remote_code
    network.configure(own_code(execution))  # as the saved model will be run, so that no kernel's rounding is in the way
    in_memory = observe(network, engine.forward, probe)
    network.configure(execution)
    state = engine.collect()
    context.report_peak_memory()
    context.end_collectives()
    if not context.group.leads:
        return
    with replacing(context.folder.model, lambda text: context.tell(events.Noted(text))):
        stop_ids = _write(context, engine, state)
        try:
            with _keeping_the_model(context, "its files could not be checked"):
                context.enforce(check_files(context.folder.model, state, job.files.folder, context.heartbeat))
                context.enforce(check_keys(context.folder.model, job.files.folder, trusted))
            del state
            with _keeping_the_model(context, "it could not be run"):
                engine.release()
                _run_saved(context, execution, probe, in_memory, stop_ids)
        except GuardError:
            remove(context.folder.model)
            raise


def _write(context: Context, engine: Engine, state: dict[str, Tensor]) -> list[int]:
    """Returns the ids on which generation stops."""
    job, progress = context.job, engine.progress
    with atomic(context.folder.model) as folder, context.beating_while_growing(folder):
        stop_ids = write_model(
            folder,
            engine.network.model,
            state,
            job.files,
            job.vocabulary,
            job.is_chat or job.is_templated,
            context.plan.precision.compute,
            job.config.model.trust_remote_code,
        )
        describe_model(folder, job, stop_ids, (job.config.eval.keep_best and progress.best_step) or progress.step)
    return stop_ids


@contextmanager
def _keeping_the_model(context: Context, what: str) -> Iterator[None]:
    """An error in a check, such as running out of memory, says nothing about the model."""
    try:
        yield
    except GuardError:
        raise
    except Exception as error:
        say(redact(traceback.format_exc()), stderr=True)
        evidence = redact(f"{type(error).__name__}: {error}").splitlines()[0][:300]
        fix = f'Try it with: finetune generate {context.folder.path} "Your prompt"'
        context.enforce([Finding("saved_model", f"The model is saved, but {what}.", evidence, fix, fatal=False)])


def _run_saved(
    context: Context, execution: Execution, probe: list[Pack], in_memory: Outputs, stop_ids: list[int]
) -> None:
    plan = context.plan
    towers = plan.facts.tower_parameters * BYTES[plan.precision.compute]
    if (whole_weights_bytes(plan.facts, plan.precision) + towers) / GIB > 0.9 * plan.memory.usable_gib:
        context.tell(events.Noted("The model does not fit one device, so its files were checked but not run."))
    elif context.guard_is_on("saved_model") or context.config.eval.samples:
        reloaded, keys = _reload(context, context.folder.model)
        context.heartbeat()
        execution = own_code(execution).replace(recompute=0)
        tuned = Network(reloaded, plan.facts, execution, context.group.device)
        context.enforce(check_outputs(observe(tuned, tuned, probe), in_memory, keys, plan.precision.compute))
        tuned.configure(execution.with_kernels(INFERENCE_KERNELS))
        with _keeping_the_model(context, "it gave no sample answers"):
            _sample(context, tuned.eval().model, stop_ids)


def _reload(context: Context, saved: Path | None) -> tuple[Any, Keys]:
    job, plan = context.job, context.plan
    base, adapter = (saved, None) if saved and plan.method == "full" else (job.files.folder, saved)
    vocabulary = job.vocabulary.replace(new_ids=()) if base == saved else job.vocabulary
    trusted = job.config.model.trust_remote_code
    return load_saved(base, adapter, vocabulary, plan.facts, plan.precision, context.group.device, trusted, towers=True)


def _sample(context: Context, model: Any, stop_ids: list[int]) -> None:
    source, job = context.held_out if len(context.held_out) else context.examples, context.job
    examples = list(itertools.islice((each for each in source if each.label is not False), context.config.eval.samples))
    if not examples:
        return
    if job.is_chat:
        pairs = [example.last_answer() for example in examples]
    else:
        cuts = [min(_TEXT_PROMPT_TOKENS, len(example.ids) // 2) for example in examples]
        pairs = [
            (e.ids[:cut].tolist(), e.ids[cut:][:_SAMPLE_TOKENS].tolist()) for e, cut in zip(examples, cuts, strict=True)
        ]
    prompts = [prompt for prompt, _ in pairs]
    after = complete(model, prompts, stop_ids, _SAMPLE_TOKENS)
    if context.plan.method == "full":
        release(model)
        model, _ = _reload(context, None)
    with nullcontext() if context.plan.method == "full" else model.disable_adapter():
        before = complete(model, prompts, stop_ids, _SAMPLE_TOKENS)
    tokenizer = load_tokenizer(job.vocabulary.folder, job.config.model.trust_remote_code)
    opening, closing = _frame(tokenizer, job.config.data.system) if job.is_chat else ("", "")
    for (prompt, expected), old, new in zip(pairs, before, after, strict=True):
        asked, *answers = tokenizer.batch_decode([prompt, expected, old, new], skip_special_tokens=True)
        context.tell(events.Sampled(asked.removeprefix(opening).removesuffix(closing), *answers))


def _frame(tokenizer: Any, system: str | None) -> tuple[str, str]:
    """What the template puts around every question, which a reader of the samples need not see."""
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": MARK}]
    ids = tokenizer.encode(ChatFormat(tokenizer).prompt(messages), add_special_tokens=False)
    opening, found, closing = tokenizer.decode(ids, skip_special_tokens=True).partition(MARK)
    return (opening, closing) if found else ("", "")
