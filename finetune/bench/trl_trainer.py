"""trl on a job's own examples, adapter and precision: `python -m finetune.bench.trl_trainer FOLDER REQUEST`."""

from __future__ import annotations

import gc
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback

from finetune.bench.benchmark import Trial
from finetune.bench.trl_images import dataset_of, processor_of
from finetune.bench.trl_objectives import distillation_trainer, grpo_trainer, preference_trainer
from finetune.common.lifeline import die_with_parent
from finetune.data.examples import Example, Order
from finetune.data.tokens.tokenizer import load_tokenizer
from finetune.messages.job import Job
from finetune.model.build import load_saved, make_trainable, release, start_from
from finetune.model.classifier import Classifier
from finetune.model.weights.load import add_tokens, load_base
from finetune.scoring.rewards import Rewards
from finetune.train.context import peak_memory_gib

_TRL_MICRO_BATCH = 8
_OPTIMIZERS = {
    "adamw": "adamw_torch_fused",
    "adamw_8bit": "adamw_8bit",
    "paged_adamw": "paged_adamw_32bit",
    "paged_adamw_8bit": "paged_adamw_8bit",
}


class _Clock(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.marks: list[float] = []
        self.at_mark: Callable[[], None] = lambda: None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())
        self.at_mark()

    on_step_end = on_train_begin


def run(job: Job, settings: dict[str, Any], warm_up: int, steps: int) -> Trial:
    """Examples arrive already tokenized, so trl's own preparation is not timed. With images it has no such way."""
    from trl import SFTConfig, SFTTrainer

    config, plan, device = job.config, job.plan, torch.device(job.plan.hardware.kind)
    examples = job.corpus.split()[0]
    order = Order(examples, config.batch_size, config.train.seed)
    batches = [order.step(step) for step in range(1, steps + 1)]
    rows = [{"input_ids": each.ids.tolist(), "labels": each.labels.tolist()} for batch in batches for each in batch]
    has_images = plan.workload.images is not None
    kernel = "flash_attention_2" if plan.execution.attention == "flash_attn" else plan.facts.own_attention
    facts = plan.facts.replace(own_attention=kernel)
    # A loss scaler refuses fp16 trainable weights, so trl's users load those in fp32.
    precision = (
        plan.precision.replace(compute="fp32")
        if (plan.method, plan.precision.compute) == ("full", "fp16")
        else plan.precision
    )
    model, _ = load_base(job.files.folder, facts, precision, device, config.model.trust_remote_code, has_images)
    add_tokens(model, job.vocabulary)
    model = make_trainable(model, config, plan.facts, precision, list(job.vocabulary.trained_ids))
    if job.files.adapter:
        start_from(model, job.files.adapter)
    if precision.compute == "fp16":
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.data = parameter.data.float()
    micro = max(size for size in _divisors(_batch_size(job)) if size <= _TRL_MICRO_BATCH)
    options: dict[str, Any] = {
        "per_device_train_batch_size": micro,
        "train_sampling_strategy": "sequential",
        **settings,
    }
    torch.backends.cuda.enable_cudnn_sdp(options.pop("cudnn_attention", True))
    options.setdefault("gradient_accumulation_steps", _batch_size(job) // options["per_device_train_batch_size"])
    options = {
        "output_dir": str(job.output),
        "max_length": plan.workload.max_length,
        "num_train_epochs": 1,
        **options,
        "learning_rate": job.plan.learning_rate,
        "optim": _OPTIMIZERS[config.train.optimizer],
        "bf16": plan.precision.compute == "bf16",
        "fp16": plan.precision.compute == "fp16",
        "use_cpu": device.type == "cpu",
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    clock, tokenizer = _Clock(), load_tokenizer(job.vocabulary.folder, config.model.trust_remote_code)
    if config.objective != "sft":
        return _run_other_objective(
            job, model, tokenizer, [each for batch in batches for each in batch], options, warm_up
        )
    data, seen = Dataset.from_list(rows), list[tuple[int, int]]()
    if has_images:
        data = dataset_of(examples, [position for step in range(1, steps + 1) for position in order.positions(step)])
        tokenizer = processor_of(job)
    trainer = SFTTrainer(model, SFTConfig(**options), train_dataset=data, processing_class=tokenizer, callbacks=[clock])

    def count(_module: Any, _args: Any, inputs: dict[str, Any]) -> None:
        mask = inputs.get("attention_mask")  # packing and grouping move examples between steps, so tokens are counted
        seen.append((len(clock.marks), inputs["input_ids"].numel() if mask is None else mask.sum()))

    model.register_forward_pre_hook(count, with_kwargs=True)
    try:
        trainer.train()
    finally:
        release(model)
    first = min(warm_up, len(clock.marks) - 2)
    seconds = [end - start for start, end in zip(clock.marks[first:], clock.marks[first + 1 :], strict=False)]
    return Trial(seconds, sum(int(tokens) for step, tokens in seen if step > first), peak_memory_gib(device))


def _run_other_objective(
    job: Job, model: Any, tokenizer: Any, examples: list[Example], options: dict[str, Any], warm_up: int
) -> Trial:
    """If the reference is computed ahead, each timed token bears its share of that, as with us."""
    clock, tokens, started = _Clock(), list[int](), time.perf_counter()
    try:
        trainer = _trainer_for(job, model, tokenizer, examples, options)
        trainer.add_callback(clock)
        clock.at_mark = lambda: tokens.append(trainer.tokens_seen)
        trainer.train()
    finally:
        release(model)
    first, ahead = (
        min(warm_up, len(clock.marks) - 2),
        (clock.marks[0] - started) * options.get("precompute_ref_log_probs", 0),
    )
    steps = zip(itertools.pairwise(clock.marks[first:]), itertools.pairwise(tokens[first:]), strict=True)
    seconds = [end - start + ahead * (after - before) / tokens[-1] for (start, end), (before, after) in steps]
    return Trial(seconds, tokens[-1] - tokens[first], peak_memory_gib(torch.device(job.plan.hardware.kind)))


def _trainer_for(job: Job, model: Any, tokenizer: Any, examples: list[Example], options: dict[str, Any]) -> Any:
    if not _samples(job):
        return preference_trainer(job.config, model, tokenizer, examples, options)
    options = {key: value for key, value in options.items() if key not in ("max_length", "train_sampling_strategy")}
    if job.teacher and job.plan.teacher:
        files, plan, trusted = job.teacher.files, job.plan.teacher, job.config.model.trust_remote_code
        vocabulary = job.teacher.vocabulary
        teacher, _ = load_saved(
            files.folder, files.adapter, vocabulary, plan.facts, plan.precision, model.device, trusted
        )
        return distillation_trainer(job.config, model, teacher, tokenizer, examples, options)
    rewards = Rewards(
        job.config, job.reward_models, partial(Classifier, compute=job.plan.precision.compute, device=model.device)
    )
    return grpo_trainer(
        job.config,
        model,
        tokenizer,
        examples,
        options,
        lambda answers: [each.reward for each in rewards.score(answers)],
    )


def search(job: Job) -> list[tuple[dict[str, Any], float]]:
    """One change at a time, each kept if it is faster."""
    tried: list[tuple[dict[str, Any], float]] = []

    def best() -> dict[str, Any]:
        return max(tried, key=lambda pair: pair[1])[0]

    def attempt(settings: dict[str, Any]) -> float:
        trial = _unless_out_of_memory(job, settings, warm_up=1, steps=2 if _samples(job) else 3)
        tried.append((settings, trial.tokens_per_second if trial else 0))
        return tried[-1][1]

    sizes = _divisors(_batch_size(job))
    # KTO takes its z from the micro-batch, and passes over a single short sample are never the fastest.
    skipped = {"kto": 1, "grpo": 2, "distill": 2}.get(job.config.objective, 0)
    sizes = sizes[min(skipped, len(sizes) - 1) :]
    smallest = {"per_device_train_batch_size": sizes[0], "gradient_checkpointing": False}
    if not attempt(smallest) or job.plan.execution.recompute:
        attempt(smallest | {"gradient_checkpointing": True})
    if job.plan.hardware.kind == "cuda" and find_spec("liger_kernel"):  # early, as it lets larger batches fit
        attempt(best() | {"use_liger_kernel": True})
    if job.plan.hardware.capability >= 9:  # where PyTorch prefers cuDNN's kernel, which is built anew for each length
        attempt(best() | {"cudnn_attention": False})
    for size in sizes[1:]:
        grouped = {"per_device_train_batch_size": size, "train_sampling_strategy": "group_by_length"}
        if job.config.objective != "sft" or job.plan.workload.images:  # trl cannot group those by length
            del grouped["train_sampling_strategy"]
        if attempt(best() | grouped) < 0.95 * max(speed for _, speed in tried):
            break
    for change in _other_changes(job, best()):
        attempt(best() | change)
    return tried


def _other_changes(job: Job, best: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if _samples(job):
        yield {"cache_implementation": "static"}
    if job.config.objective == "grpo":
        yield {"use_transformers_continuous_batching": True}
    if job.config.objective != "sft":
        yield from [{"precompute_ref_log_probs": True}] * bool(job.config.traits.reference_passes)
        return
    if job.plan.workload.images:  # trl does not pack them, but can read them ahead
        yield {"dataloader_num_workers": 1}
        return
    workload, batch = job.plan.workload, job.config.batch_size
    if (size := min(max(best["per_device_train_batch_size"], 2), batch)) > 1 and batch % size == 0:
        yield {"per_device_train_batch_size": size, "padding_free": True, "max_length": None}
    length = max(workload.longest, 512)  # the shortest packs that cut nothing, since SDPA pays for a pack squared
    in_step, in_pass = (
        max(round(examples * workload.mean / length), 1) for examples in (batch, best["per_device_train_batch_size"])
    )
    yield {
        "packing": True,
        "max_length": length,
        "per_device_train_batch_size": in_pass,
        "gradient_accumulation_steps": in_step // in_pass,
    }


def _unless_out_of_memory(job: Job, settings: dict[str, Any], warm_up: int, steps: int) -> Trial | None:
    try:
        return run(job, settings, warm_up, steps)
    except torch.OutOfMemoryError:
        return None
    finally:
        gc.collect()


def _batch_size(job: Job) -> int:
    """trl counts samples, and not prompts."""
    return job.config.batch_size * (job.config.sequences if _samples(job) else 1)


def _samples(job: Job) -> bool:
    return job.config.traits.rows == "prompts"


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


if __name__ == "__main__":
    die_with_parent(int(os.environ["FINETUNE_PARENT"]))
    folder, request = Path(sys.argv[1]), json.loads(sys.argv[2])
    given = Job.model_validate_json((folder / "job.json").read_bytes())
    result = (
        search(given) if "search" in request else _unless_out_of_memory(given, steps=given.plan.steps or 1, **request)
    )
    (folder / "result.json").write_text(json.dumps(result))
