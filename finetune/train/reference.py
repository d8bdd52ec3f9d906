"""The reference pass: before step 1, the model scores all that the run will compare it with later."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator, Sequence

from finetune.data.examples import Example, Order
from finetune.run import events
from finetune.run.reference import read_reference, write_reference
from finetune.train.context import Context
from finetune.train.engines.base import Engine
from finetune.train.steps import refer

# Several steps' rows are packed together, so that a prefix which they share is computed less often.
_ROWS_AT_ONCE = 128
_SECONDS_BETWEEN_SAVES, _SECONDS_BETWEEN_LINES = 120, 20


def take_reference(context: Context, engine: Engine) -> None:
    """Before any checkpoint is loaded. What an earlier attempt stored is used as it is. A collective."""
    if not context.config.traits.reference_passes:
        return
    group, objective, job = context.group, context.objective, context.job
    is_kept = job.mode == "train"
    stored = read_reference(job.output, job.id) if group.leads and is_kept else {}
    objective.reference = group.all_gather_object(stored)[0]
    known, saved_at, said_at = len(objective.reference), time.monotonic(), time.monotonic()
    context.enter("referring")
    for done, rows in _groups(context):
        refer(engine, objective, rows)
        if group.leads and is_kept and time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
            write_reference(job.output, job.id, objective.reference)
            saved_at = time.monotonic()
        if time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
            context.tell(events.Referred(done))
            said_at = time.monotonic()
    if group.leads and is_kept and len(objective.reference) > known:
        write_reference(job.output, job.id, objective.reference)


def _groups(context: Context) -> Iterator[tuple[float, Sequence[Example]]]:
    """Each with the share that is then done. Step 1 is alone, so that it is packed and rounded as in training."""
    train, plan, objective = context.config.train, context.plan, context.objective
    assert plan.steps and plan.steps_per_epoch
    # Later epochs have the same rows; but what is scored before a step depends on who shares it.
    steps = plan.steps if context.config.traits.extra_passes else min(plan.steps, plan.steps_per_epoch)
    order = Order(context.examples, train.batch_size, train.seed)
    held_out = context.held_out.select(context.held_out.rows[: None if context.job.mode == "train" else 0])
    batches = itertools.chain(map(order.step, range(1, steps + 1)), held_out.batches(train.batch_size))
    total = steps + math.ceil(len(held_out) / train.batch_size)
    rows: list[Example] = []
    for number, batch in enumerate(batches, 1):
        rows += objective.referred_to(batch)
        if number in (1, total) or len(rows) >= _ROWS_AT_ONCE * context.group.size:
            yield number / total, rows
            rows = []
