"""Tiny random models, small data, and ways to run a job inside the test's own process."""

import csv
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

from finetune.common.errors import FinetuneError
from finetune.common.files import atomic, cache_folder, digest, read_json, write_json
from finetune.config.compose import compose
from finetune.launch.ranks import Ending
from finetune.messages.events import Mailbox, Warned
from finetune.prepare.pipeline import prepare
from finetune.prepare.topology import Topology
from scripts.families import FAMILIES

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You sort the ship's log. Answer in a few plain words, and never guess at what the log does not say."
MINIATURE = {"miniature": True, "train.max_steps": 2, "train.batch_size": 4, "eval.samples": 0}
# The recipes whose miniature has two ranks, with its strategy and dtype.
FOUNDING_ON_SEVERAL = {
    "mistral7b_qlora_4x3080": ("ddp", "bf16"),
    "neox20b_lora8bit": ("ddp", "fp16"),
    "qwen2_7b_lora_ddp": ("ddp", "bf16"),
    "mixtral8x7b_full_zero3": ("zero3", "bf16"),
    "llama2_70b_qlora_zero3": ("zero3", "bf16"),
    "llama31_70b_qlora_2x24gb": ("zero3_offload", "bf16"),
    "neox20b_sentiment_grpo": ("ddp", "fp16"),
}

PROCESSOR = "preprocessor_config.json"

_WIDE = {"initializer_range": 0.1, "init_std": 0.1}
_SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
_GATED = _SMALL | {"intermediate_size": 128, "num_key_value_heads": 2}
SHAPES = {
    "llama": _GATED,
    "mistral": _GATED | {"sliding_window": 12},
    "qwen2": _GATED | {"tie_word_embeddings": True},
    "qwen3": _GATED | {"head_dim": 16},
    "gemma": _GATED | {"head_dim": 16},
    "gemma2": _GATED | {"head_dim": 16, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "granite": _GATED | {"logits_scaling": 4.0, "residual_multiplier": 0.5},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "opt": _SMALL | {"ffn_dim": 128, "word_embed_proj_dim": 64},
    "gpt_neox": _SMALL | {"intermediate_size": 128},
    "phi": _SMALL | {"intermediate_size": 128},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 4},
    "mixtral": _GATED | {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def tiny(kind="llama", quantization=None, **changes):
    """The folder of a random model, with weights large enough for its outputs to depend on the context."""
    shape = (SHAPES | FAMILIES)[kind]
    folder = cache_folder("test-models") / f"{kind}-{digest(shape, changes, quantization)[:8]}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with atomic(folder) as partial:
                write = _write_family if kind in FAMILIES else _write_shape
                write({"model_type": kind} | shape, changes, quantization, partial)
    return folder


def _write_shape(shape, changes, quantization, folder):
    from finetune.model.families.structure import load_config
    from finetune.model.weights.random_init import stand_in_tokenizer, write_random

    tokenizer = stand_in_tokenizer()
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    write_random(load_config(_WIDE | shape | tokens | changes), folder, tokenizer, quantization)


def _write_family(shape, changes, quantization, folder):
    from finetune.model.weights.random_init import write_miniature

    inner = {"text_config": shape["text_config"] | _WIDE | changes} if "text_config" in shape else changes
    write_miniature(shape | _WIDE | inner | ({"quantization_config": quantization} if quantization else {}), folder)
    if "text_config" in shape:
        (folder / PROCESSOR).write_text('{"do_resize": true}')


def in_fp8(folder, block=None):
    """A copy with one scale for each of the blocks' matrices, as Mistral's have, or for each square of one."""
    import torch

    def stored(name, weight):
        if not (name.endswith("proj.weight") and "vision" not in name):
            return {name: weight}
        height, width = (block, block) if block else weight.shape
        squares = weight.view(-1, height, weight.shape[1] // width, width)
        scales = squares.abs().amax((1, 3), keepdim=True) / 448
        tensors = {name: (squares / scales).view(weight.shape).to(torch.float8_e4m3fn)}
        if block:
            return tensors | {f"{name}_scale_inv": scales[:, 0, :, 0]}
        return tensors | {
            f"{name}_scale_inv": scales.view(()),
            name.replace("weight", "activation_scale"): torch.ones(()),
        }

    settings = {"quant_method": "fp8", "weight_block_size": block and [block, block]}
    return _quantized_copy(folder, stored, settings | {"activation_scheme": "dynamic" if block else "static"})


def in_mxfp4(folder):
    """A copy whose experts are random MXFP4 values, in gpt-oss's layout."""
    import torch

    def stored(name, weight):
        if weight.ndim < 3:
            return {name: weight}
        groups, random = (len(weight), weight.shape[2], weight.shape[1] // 32), torch.Generator().manual_seed(0)
        blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8, generator=random)
        return {
            f"{name}_blocks": blocks,
            f"{name}_scales": torch.randint(120, 124, groups, dtype=torch.uint8, generator=random),
        }

    return _quantized_copy(folder, stored, {"quant_method": "mxfp4"})


def _quantized_copy(folder, stored, settings):
    from safetensors.torch import load_file, save_file

    copy = folder.with_name(f"{folder.name}-{digest(settings)[:8]}")
    with FileLock(f"{copy}.lock"):
        if not copy.exists():
            with atomic(copy) as partial:
                shutil.copytree(folder, partial)
                parts = (stored(*item) for item in load_file(folder / "model.safetensors").items())
                tensors = {name: tensor.contiguous() for part in parts for name, tensor in part.items()}
                save_file(tensors, partial / "model.safetensors", {"format": "pt"})
                write_json(
                    partial / "config.json", read_json(folder / "config.json") | {"quantization_config": settings}
                )
    return copy


def pairs(count=11, seed=0):
    """Rows of unequal length."""
    rng = random.Random(seed)
    words = "the sea be blue an' the wind be fair what is a ship Paris water gold seven Moon".split()  # noqa: SIM905

    def sentence(longest):
        return " ".join(rng.choices(words, k=rng.randint(1, longest)))

    return [{"prompt": f"{index} {sentence(14)}", "response": sentence(9)} for index in range(count)]


INTENTS = {"card": "gold", "card lost": "sea", "card lost at sea": "Moon", "Cash": "ship"}


def tickets(count=120, seed=0):
    """Rows in which one word tells the label. Three of the labels begin alike."""
    rng = random.Random(seed)
    labels = rng.choices(list(INTENTS), k=count)
    return [{"text": f"{rng.randrange(1000)} the {INTENTS[label]}", "category": label} for label in labels]


def write_csv(path, rows, encoding="utf-8", **dialect):
    with Path(path).open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@cache
def small_csv():
    path = cache_folder("test-data") / "pairs.csv"
    with atomic(path) as partial:
        write_csv(partial, pairs())
    return path


@cache
def tickets_csv():
    path = cache_folder("test-data") / "tickets.csv"
    with atomic(path) as partial:
        write_csv(partial, tickets())
    return path


def judged_csv(objective):
    """`pairs`, each with another row's answer as the worse one."""
    rows = pairs()
    rows = [
        {"prompt": row["prompt"], "chosen": row["response"], "rejected": f"no {rows[place - 1]['response']}"}
        for place, row in enumerate(rows)
    ]
    if objective == "kto":
        rows = [
            {"prompt": row["prompt"], "response": row["chosen" if place % 3 else "rejected"], "label": bool(place % 3)}
            for place, row in enumerate(rows)
        ]
    path = cache_folder("test-data") / f"{objective}.csv"
    with atomic(path) as partial:
        write_csv(partial, rows)
    return str(path)


def settings(kind="llama", **overrides):
    """Overrides for a quick, exact run. `train__lr=…` stands for `train.lr`."""
    defaults = {
        "model.name": str(overrides.pop("model__name", None) or tiny(kind)),
        "data.path": str(small_csv()),
        "hardware": "cpu",
        "method": "lora",
        "precision": "fp32",
        "train.batch_size": 5,
        "train.max_steps": 4,
        "train.lr": 1e-3,
        "eval.samples": 0,
    }
    return defaults | {key.replace("__", "."): value for key, value in overrides.items()}


def job_for(overrides, output=None, recipe=None):
    job = prepare(compose(recipe, overrides), Topology()).job()
    return job.replace(output=Path(output or tempfile.mkdtemp(dir=cache_folder("test-runs"))))


def context_for(job, group=None):
    import torch

    from finetune.train.context import Context
    from finetune.train.engines.group import ProcessGroup

    mailbox = Mailbox(Path(tempfile.mkdtemp(dir=cache_folder("test-runs"))), "rank-0")
    return Context(job, group or ProcessGroup(torch.device(job.plan.hardware.kind)), mailbox)


def engine_for(overrides):
    """A context, and an engine that is ready for step 1."""
    from finetune.train.stages import get_ready

    context = context_for(job_for(overrides))
    return context, get_ready(context).engine


def source_of(context, engine):
    from finetune.train.stages import source_for

    source = source_for(context)
    source.attach(engine)
    return source


def take_reference(context, engine):
    source_of(context, engine).start()


def loss_on(engine, objective, batches):
    from finetune.train.rows import evaluate_on

    return evaluate_on(engine, objective, batches).means["loss"]


def curve(context, engine, steps=None):
    """The loss and gradient norm of each step."""
    from finetune.train.loop import Loop
    from finetune.train.rows import train_on

    loop = Loop(context, source_of(context, engine), lambda _: None)
    numbers = range(engine.progress.step + 1, (steps or loop.steps) + 1)
    results = [train_on(engine, context.objective, loop.source.order.step(step), loop.lr_at(step)) for step in numbers]
    engine.progress.step = numbers[-1]
    return [(result.loss, result.grad_norm) for result in results]


def warnings_of(context):
    return [event.finding for event in context.mailbox.collect() if isinstance(event, Warned)]


def needs(program):
    if not shutil.which(program):
        assert not os.environ.get("CI"), f"{program} must be installed in CI"
        pytest.skip(f"needs {program}")


def run_inline(job, topology, listen, env=None):
    """Stands in for `run_ranks`: the rank's real stages, without the seconds that a fresh process takes to import."""
    from finetune.train.stages import run_rank

    context, ending = context_for(job), Ending(code=0)
    post = context.mailbox.post

    def relay(posted):
        post(posted)
        for event in context.mailbox.collect():
            ending.note(event)
            listen(event)

    context.mailbox.post = relay
    try:
        run_rank(context)
    except (FinetuneError, OSError, RuntimeError) as error:
        from finetune.train.rank import failure_of

        relay(failure_of(error))
    return ending


def steps_of(metrics):
    return [(line["loss"], line["grad_norm"]) for line in metrics if "loss" in line]


def assert_same_curve(found, expected, rel=1e-4):
    assert len(found) == len(expected) > 0
    flat = [[value for step in each for value in step] for each in (found, expected)]
    assert flat[0] == pytest.approx(flat[1], rel=rel), f"{found} is not {expected}"


def words(overrides):
    return [f"{key}={'null' if value is None else value}" for key, value in overrides.items()]


def start(*arguments, env=None, prefix=(), **options):
    command = [*prefix, sys.executable, "-m", "finetune", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | (env or {}), **pipes | options)


def command(*arguments, code=0, stdin=None, **options):
    process = start(*arguments, stdin=subprocess.PIPE, **options)
    out, err = process.communicate(stdin)
    assert process.returncode == code, f"{out}\n{err}"
    assert "Traceback" not in err
    return subprocess.CompletedProcess(process.args, code, out, err)


def wait_for(condition, seconds=180, process=None):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def wait_for_step(process, output, step):
    """Returns the processes that the run has started."""
    from finetune.run.folder import RunFolder

    wait_for(lambda: len(steps_of(RunFolder(Path(output)).metrics())) >= step, process=process)
    return psutil.Process(process.pid).children(recursive=True)


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(running, processes))


def grpo(**more):
    """Keys for a quick run on rewards. A row's reward does not vary if its number is a multiple of 4."""
    path = cache_folder("test-data") / "rewards.py"
    with atomic(path) as partial:
        partial.write_text(
            "def varied(prompts, completion_ids, **_):\n"
            "    return [sum(ids) % 5 * bool(int(p.split()[0]) % 4) for p, ids in zip(prompts, completion_ids)]\n"
        )
    keys = {"objective": "grpo", "reward.functions": f"{path}:varied", "rollout.samples": 3, "rollout.max_tokens": 6}
    return keys | {key.replace("__", "."): value for key, value in more.items()}


def distill(**more):
    """Keys for a quick run under a teacher of another family, with the same tokenizer."""
    keys = {"objective": "distill", "teacher.name": str(tiny("qwen2")), "guards.skip": "rehearsal,teacher"}
    return keys | {key.replace("__", "."): value for key, value in more.items()}
