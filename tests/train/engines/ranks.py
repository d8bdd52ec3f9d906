"""Runs many cases in one process group: `python -m tests.train.engines.ranks FOLDER`, once per rank."""

import faulthandler
import gc
import json
import os
import sys
from pathlib import Path

import torch

from finetune.common.lifeline import die_with_parent
from finetune.messages.events import Assessed, Sampled, Searched, Warned
from finetune.messages.job import Job
from finetune.model.kernels.compiled import Region
from finetune.model.weights.load import shape_of
from finetune.run.checkpoints import optimizer_layout
from finetune.train.engines.group import ProcessGroup
from finetune.train.finish import finish
from finetune.train.rows import cache_ref_logprobs, train_on
from finetune.train.save_state import load_checkpoint, save_checkpoint
from finetune.train.stages import get_ready, run_rank
from scripts.sharded_load import measure_load
from tests.objectives.weighted_pairs import WeightedPairs
from tests.support import context_for, curve, loss_on, take_reference


def stored_bytes(tensors):
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def memory(context, engine):
    """Bytes that a forward pass leaves alive, wherever they are held, and bytes of shards and optimizer state."""
    from finetune.data.packs import idle_pack
    from tests.gpu.live_bytes import LiveBytes

    engine.idle_step()  # leaves the rate at 0
    with LiveBytes() as live:
        loss = engine.forward(idle_pack()).to_minimize
        gc.collect()
        after_forward = live.current
    engine._backward(loss, 1.0, is_last=True)
    engine._update(1.0)
    parameters = list(engine.network.parameters())
    state = [value for each in engine.optimizer.state.values() for value in each.values() if torch.is_tensor(value)]
    return {
        "after_forward": after_forward,
        "whole": sum(shape_of(p).numel() * p.element_size() for p in parameters),
        "held": sum(getattr(p, "ds_tensor", p).nbytes for p in parameters),
        "optimizer": stored_bytes([*state, *engine.local_masters()]),
    }


def run_whole(job, group):
    context = context_for(job, group)
    run_rank(context)
    events = context.mailbox.collect()
    samples = [[event.before, event.after] for event in events if isinstance(event, Sampled)]
    found = {"warnings": [str(event.finding) for event in events if isinstance(event, Warned)], "samples": samples}
    searches = [event for event in events if isinstance(event, Searched)]
    found["trials"] = {trial.lr: trial.loss for search in searches for trial in search.trials}
    for event in events:
        if isinstance(event, Assessed):
            found |= {"verdict": event.verdict.model_dump(), "doubted": [row.origin for row in event.doubted]}
    return found


def run_case(job, case, group):
    from finetune.model import build

    context, make_trainable, loaded = context_for(job, group), build.make_trainable, []

    if case.get("pairs"):
        context.objective = WeightedPairs(context.config, None)

    def spy(model, *args):
        loaded.append(sum(parameter.numel() for parameter in model.parameters()))
        return make_trainable(model, *args)

    build.make_trainable = spy
    try:
        engine = get_ready(context).engine
    finally:
        build.make_trainable = make_trainable
    result = {
        "world_size": group.size,
        "loaded": loaded[0],
        "fell_back": engine.network.execution != job.plan.execution,
    }
    take_reference(context, engine)
    if "resume" in case:
        load_checkpoint(engine, Path(case["resume"]))
    result["curve"] = []
    if "save" in case:
        result["curve"] = curve(context, engine, 2)
        save_checkpoint(engine, Path(case["save"]), {"layout": optimizer_layout(job.config.train.optimizer, job.plan)})
    result["curve"] += curve(context, engine)
    cache_ref_logprobs(engine, context.objective, context.objective.needs_ref_logprobs(list(context.examples)[:3]))
    result["eval_loss"] = loss_on(engine, context.objective, [list(context.examples)[:3]])
    if case.get("poison"):
        before = [master.clone() for master in engine.local_masters()]
        hook = engine.network.blocks[0].register_forward_hook(lambda *seen: seen[2] * torch.nan if group.rank else None)
        result["poisoned_step_applied"] = train_on(engine, context.objective, list(context.examples), 1e-2).applied
        result["poison_moved_weights"] = not all(map(torch.equal, before, engine.local_masters()))
        hook.remove()
        result["recovered"] = train_on(engine, context.objective, list(context.examples), 0.0).applied
    if case.get("memory"):
        result["memory"] = memory(context, engine)
    if case.get("finish"):
        finish(context, engine)
    return result


if __name__ == "__main__":
    die_with_parent(os.getppid())
    gc.set_threshold(50_000)
    Region.run = lambda region, *args: region.function(*args)  # compiling is tested on one rank
    folder, group = Path(sys.argv[1]), ProcessGroup.join("cpu")
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        print(name, flush=True)
        faulthandler.dump_traceback_later(120, exit=True)
        gc.freeze()  # DeepSpeed collects often, and need not walk the libraries and earlier cases each time
        job = Job.model_validate_json(case["job"])
        if case.get("loading"):
            result = measure_load(job, group)
        else:
            result = run_whole(job, group) if case.get("whole") else run_case(job, case, group)
        (folder / f"{name}.{group.rank}.json").write_text(json.dumps(result))
    os._exit(0)
