"""A few prompts, answered before and after training, for the report."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from finetune.data.tokens.vision import Media, image_paths
from finetune.guards.proof import prove_sampler
from finetune.inference.replies import Replies, frame_of, without_frame
from finetune.messages import events
from finetune.model.build import release
from finetune.model.network import Network
from finetune.model.sampling.generation import Completion, Request
from finetune.model.sampling.sampler import Sampler
from finetune.model.sampling.speed import decoding_speed
from finetune.model.save import stop_ids_of
from finetune.plan.hardware import GIB
from finetune.plan.precision import BYTES
from finetune.plan.sampling import row_bytes
from finetune.plan.schema import Plan
from finetune.plan.sizes import whole_weights_bytes
from finetune.train.context import Context

Answers = list[list[int]]

_SAMPLE_TOKENS = 48
_SMALLEST_PACK = 2048
_TEXT_PROMPT_TOKENS = 24
_TIMED_STREAMS = (1, 32)


def fits_whole(plan: Plan) -> bool:
    towers = plan.facts.tower_parameters * BYTES[plan.precision.compute]
    return (whole_weights_bytes(plan.facts, plan.precision) + towers) / GIB <= 0.9 * plan.memory.usable_gib


def stays_sharded(plan: Plan) -> bool:
    """Whether no rank loads the whole model at the end."""
    return plan.sharding.weights and (plan.method == "qlora" or not fits_whole(plan))


@contextmanager
def room_to_sample(context: Context, network: Network, may_fail: bool) -> Iterator[None]:
    """Between steps the cache takes the place of a pass's activations.

    Work that `may_fail` at no cost to the run also takes some of the memory that the plan has left over.
    """
    plan = context.plan
    execution = network.execution
    step_tokens = context.config.batch_size * plan.workload.longest
    pack_tokens = min(execution.pack_tokens, max(step_tokens, _SMALLEST_PACK))
    spare = max(plan.memory.usable_gib - plan.memory.required_gib, 0) * GIB if may_fail else 0
    cache_bytes = row_bytes(network.facts, BYTES[plan.precision.compute], pack_tokens) + int(spare / 4)
    network.configure(execution.replace(pack_tokens=pack_tokens, cache_bytes=cache_bytes, dense_bytes=int(spare / 4)))
    try:
        yield
    finally:
        network.configure(execution)


def rehearse(context: Context, network: Network) -> None:
    """Decoding on shards is unlike any step, and would otherwise be tried only after the last. A collective."""
    if stays_sharded(context.plan):
        _answer(context, network, on_shards=True, tokens=2)


def time_decoding(context: Context, network: Network) -> None:
    """For a benchmark, on one device. On shards each token would gather every weight, which no verb does."""
    if not context.group.is_main or context.plan.sharding.weights:
        return
    sampler = Sampler(network, ())
    findings = list(prove_sampler(sampler, context.examples[0], context.plan.precision.compute))
    for finding in findings:
        context.tell(events.Warned(finding))
    if any(finding.fatal for finding in findings):
        return
    with room_to_sample(context, network, may_fail=True), sampler.ready():
        for streams in _TIMED_STREAMS:
            context.tell(events.Decoded(streams, decoding_speed(sampler, streams, _TEXT_PROMPT_TOKENS)))
            context.heartbeat()


def before_training(context: Context, network: Network) -> Answers | None:
    """The first answers, if the model as it now is cannot be had again after training. A collective."""
    plan = context.plan
    continues_an_adapter = context.job.files.adapter is not None  # switching that off would give the bare base
    if continues_an_adapter or (plan.method == "full" and stays_sharded(plan)):
        return _answer(context, network, on_shards=plan.sharding.weights)
    return None


def from_shards(context: Context, network: Network, before: Answers | None) -> None:
    """Report the answers of a model that no rank can load whole. A collective."""
    after = _answer(context, network, on_shards=True)
    if before is None and context.plan.method != "full":
        with network.model.disable_adapter():
            before = _answer(context, network, on_shards=True)
    _tell(context, before or [[] for _ in after], after)


def from_saved(context: Context, network: Network, before: Answers | None, load_base: Callable[[], Any]) -> None:
    """Report the answers of the saved model, which has been loaded again."""
    after = _answer(context, network, may_fail=True)
    if not after:
        return
    if before is None and context.plan.method == "full":
        release(network.model)
        base = Network(load_base(), network.facts, network.execution, network.device)
        base.tower = network.tower
        before = _answer(context, base)
    elif before is None:
        with network.model.disable_adapter():
            before = _answer(context, network, may_fail=True)
    _tell(context, before, after)


def _examples(context: Context) -> list[tuple[list[int], list[int], tuple[Media, ...]]]:
    """Each prompt, the answer to it that the data has, and its images."""
    source = context.held_out if len(context.held_out) else context.examples
    examples = list(itertools.islice((each for each in source if each.label is not False), context.config.eval.samples))
    if context.job.is_chat or context.config.traits.rows != "examples":
        return [(*example.last_answer(), example.media) for example in examples]
    cuts = [min(_TEXT_PROMPT_TOKENS, len(example.ids) // 2) for example in examples]
    return [
        (e.ids[:cut].tolist(), e.ids[cut:][:_SAMPLE_TOKENS].tolist(), ()) for e, cut in zip(examples, cuts, strict=True)
    ]


def _answer(
    context: Context, network: Network, on_shards: bool = False, tokens: int = _SAMPLE_TOKENS, may_fail: bool = False
) -> Answers:
    if not (requests := [Request(prompt, tokens, media=media) for prompt, _, media in _examples(context)]):
        return []
    stop_ids = stop_ids_of(network.base, context.job.vocabulary)
    # On shards each token is a collective. Ranks that round differently must not stop at different ones.
    sampler = Sampler(network, () if on_shards else stop_ids)
    sampler.retries_after_oom = not on_shards
    sampler.uses_triton = False  # a few short answers would not repay compiling and proving it
    with room_to_sample(context, network, may_fail):
        completions = sampler.sample(requests, lambda *_: context.heartbeat())
    return [list(itertools.takewhile(lambda token: token not in stop_ids, each.ids)) for each in completions]


def _tell(context: Context, before: Answers, after: Answers) -> None:
    if not after:
        return
    job = context.job
    tokenizer = context.tokenizer
    frame = frame_of(tokenizer, job.prompting) if job.is_chat else ("", "")
    replies = Replies(tokenizer, job.chat_prompting)
    for (prompt, expected, media), old, new in zip(_examples(context), before, after, strict=True):
        if expected[-1:] and expected[-1] in (job.vocabulary.stop_id, job.vocabulary.eos_id):
            expected = expected[:-1]
        wanted, first, last = (replies.read(prompt, Completion(ids)).shown() for ids in (expected, old, new))
        question = without_frame(tokenizer, frame, prompt, media)
        context.tell(events.Sampled(question, wanted, first, last, image_paths(media)))
