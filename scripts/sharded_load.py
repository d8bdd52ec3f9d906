"""Each rank's peak of live tensors while a 4-bit model loads under ZeRO-3, and the time, beside one process's.

python scripts/sharded_load.py [RANKS]. The model is a random Llama of 16 blocks, and the runs alternate.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

SHAPE = {"model_type": "llama", "hidden_size": 1536, "intermediate_size": 5376, "num_hidden_layers": 16}
SHAPE |= {"num_attention_heads": 12, "num_key_value_heads": 4, "vocab_size": 8192, "max_position_embeddings": 512}
REPEATS = 3


def measure_load(job, group, traced=True):
    """In bytes and seconds. Tracing slows it, so the time comes from a load without."""
    from finetune.model.weights.load import load_base, shape_of
    from finetune.model.weights.quantized import side_tensors
    from finetune.train.engines import zero
    from tests.gpu.live_bytes import LiveBytes

    class RealBytes(LiveBytes):
        def add(self, tensors):
            super().add(tensor for tensor in tensors if not tensor.is_meta)

    plan, live = job.plan, RealBytes()
    with zero.loading(plan, job.config.train) if group.size > 1 else nullcontext() as placing:
        group.all_reduce_max(0)
        started = time.perf_counter()
        with live if traced else nullcontext():
            model, _ = load_base(job.files.folder, plan.facts, plan.precision, group.device, placing=placing)
        seconds = time.perf_counter() - started
    scales = sum(tensor.nbytes for module in model.modules() for tensor in side_tensors(module))
    held = scales + sum(getattr(each, "ds_tensor", each).nbytes for each in model.parameters())
    whole = scales + sum(shape_of(each).numel() * each.element_size() for each in model.parameters())
    # A tensor that is read in place from its file is made by no operation, so a layer's largest is added.
    mapped = plan.facts.largest_linear * next(model.parameters()).element_size()
    return {"peak": live.peak + mapped, "held": held, "whole": whole, "seconds": seconds}


def as_rank(folder, traced):
    from finetune.common.upstream import import_bitsandbytes

    import_bitsandbytes()
    from finetune.messages.job import Job
    from finetune.train.engines.group import ProcessGroup

    job, group = Job.model_validate_json((folder / "job.json").read_bytes()), ProcessGroup.join("cpu")
    found = measure_load(job, group, traced)
    (folder / f"{group.rank}.json").write_text(json.dumps(found))
    group.all_reduce_max(0)
    os._exit(0)


def launch(model, ranks, folder, traced=False):
    from finetune.config.compose import compose
    from finetune.launch.settings import environment
    from finetune.prepare.pipeline import prepare
    from finetune.prepare.topology import Topology

    keys = {"model.name": str(model), "hardware": "cpu", "precision": "bf16", "launch.processes": ranks}
    job = prepare(compose(None, keys | {"strategy": "zero3" if ranks > 1 else "single"}), Topology()).job()
    (folder / "job.json").write_text(job.model_dump_json())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    places = [Topology(port=port, rank=rank, ranks=ranks, local_rank=rank) for rank in range(ranks)]
    command = [sys.executable, __file__, "--rank", folder, str(traced)]
    started = [subprocess.Popen(command, env=environment(job, place), stdout=subprocess.DEVNULL) for place in places]
    assert [process.wait() for process in started] == [0] * ranks
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)], job.plan


def main(ranks):
    from finetune.config.schema import Model
    from finetune.prepare.model_source import random_weights_of

    model, seconds = random_weights_of(SHAPE, Model()), {1: [], ranks: []}
    with tempfile.TemporaryDirectory() as folder:
        for count in [1, ranks] * REPEATS:
            seconds[count].append(max(each["seconds"] for each in launch(model, count, Path(folder))[0]))
        found, plan = launch(model, ranks, Path(folder), traced=True)
    block = 2 * plan.facts.block_parameters
    for rank, each in enumerate(found):
        sizes = {"peak": each["peak"], "share": each["held"], "block": block, "whole model": each["whole"]}
        print(f"rank {rank}:", ", ".join(f"{name} {size / 2**20:.0f} MiB" for name, size in sizes.items()))
    ratio = statistics.median(many / one for one, many in zip(seconds[1], seconds[ranks], strict=True))
    print(f"planned peak {plan.memory.loading_gib * 1024:.0f} MiB; seconds {seconds}; median ratio {ratio:.2f}")


if __name__ == "__main__":
    as_rank(Path(sys.argv[2]), sys.argv[3] == "True") if sys.argv[1:2] == ["--rank"] else main(
        int(sys.argv[1]) if sys.argv[1:] else 4
    )
