"""A few prompts, answered before and after training, for the report."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from finetune.data.tokens.tokenizer import load_tokenizer
from finetune.inference.replies import Replies, frame_of, without_frame
from finetune.messages import events
from finetune.model.build import release
from finetune.model.network import Network
from finetune.model.sampling.choice import Request
from finetune.model.sampling.sampler import Completion, Sampler
from finetune.model.save import stop_ids_of
from finetune.plan.hardware import GIB
from finetune.plan.precision import BYTES
from finetune.plan.sampling import row_bytes
from finetune.plan.schema import Plan
from finetune.plan.sizes import whole_weights_bytes
from finetune.train.context import Context

Answers = list[list[int]]

_SAMPLE_TOKENS = 48
_TEXT_PROMPT_TOKENS = 24


def fits_whole(plan: Plan) -> bool:
    towers = plan.facts.tower_parameters * BYTES[plan.precision.compute]
    return (whole_weights_bytes(plan.facts, plan.precision) + towers) / GIB <= 0.9 * plan.memory.usable_gib


def stays_sharded(plan: Plan) -> bool:
    """Whether no rank loads the whole model at the end."""
    return plan.sharding.weights and (plan.method == "qlora" or not fits_whole(plan))


def rehearse(context: Context, network: Network) -> None:
    """Decoding on shards is unlike any step, and would otherwise be tried only after the last. A collective."""
    if stays_sharded(context.plan):
        _answer(context, network, tokens=2)


def before_training(context: Context, network: Network) -> Answers | None:
    """Only if there will be no other way to get them. A collective."""
    return _answer(context, network) if stays_sharded(context.plan) and context.plan.method == "full" else None


def from_shards(context: Context, network: Network, before: Answers | None) -> None:
    """A collective."""
    after = _answer(context, network)
    if context.plan.method != "full":
        with network.model.disable_adapter():
            before = _answer(context, network)
    _tell(context, before or [[] for _ in after], after)


def from_saved(context: Context, network: Network, load_base: Callable[[], Any]) -> None:
    if not (after := _answer(context, network)):
        return
    if context.plan.method == "full":
        release(network.model)
        before = _answer(context, Network(load_base(), network.facts, network.execution, network.device))
    else:
        with network.model.disable_adapter():
            before = _answer(context, network)
    _tell(context, before, after)


def _examples(context: Context) -> list[tuple[list[int], list[int]]]:
    """Each prompt, and the answer to it that the data has."""
    source = context.held_out if len(context.held_out) else context.examples
    examples = list(itertools.islice((each for each in source if each.label is not False), context.config.eval.samples))
    if context.job.is_chat or context.config.traits.rows != "examples":
        return [example.last_answer() for example in examples]
    cuts = [min(_TEXT_PROMPT_TOKENS, len(example.ids) // 2) for example in examples]
    return [
        (e.ids[:cut].tolist(), e.ids[cut:][:_SAMPLE_TOKENS].tolist()) for e, cut in zip(examples, cuts, strict=True)
    ]


def _answer(context: Context, network: Network, tokens: int = _SAMPLE_TOKENS) -> Answers:
    if not (requests := [Request(prompt, tokens) for prompt, _ in _examples(context)]):
        return []
    execution, stop_ids = network.execution, stop_ids_of(network.base, context.job.vocabulary)
    room = row_bytes(network.facts, BYTES[context.plan.precision.compute], execution.pack_tokens)
    network.configure(execution.replace(cache_bytes=room, dense_bytes=0))
    # On shards each token is a collective. Ranks that round differently must not stop at different ones.
    sampler = Sampler(network, () if stays_sharded(context.plan) else stop_ids)
    sampler.retries_after_oom = not stays_sharded(context.plan)
    completions = sampler.sample(requests, lambda *_: context.heartbeat())
    network.configure(execution)
    return [list(itertools.takewhile(lambda token: token not in stop_ids, each.ids)) for each in completions]


def _tell(context: Context, before: Answers, after: Answers) -> None:
    if not after:
        return
    job = context.job
    tokenizer = load_tokenizer(job.vocabulary.folder, job.config.model.trust_remote_code)
    frame = frame_of(tokenizer, job.prompting) if job.is_chat else ("", "")
    replies = Replies(tokenizer, job.chat_prompting)
    for (prompt, expected), old, new in zip(_examples(context), before, after, strict=True):
        if expected[-1:] and expected[-1] in (job.vocabulary.stop_id, job.vocabulary.eos_id):
            expected = expected[:-1]
        found = (Completion(ids) for ids in (expected, old, new))
        answers = (replies.read(prompt, completion).shown() for completion in found)
        context.tell(events.Sampled(without_frame(tokenizer, frame, prompt), *answers))
