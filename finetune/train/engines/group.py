"""The ranks of a job, and the few collectives that the step needs. With one rank, each is a no-op."""

from __future__ import annotations

import datetime
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from finetune.common.rendezvous import LOOPBACK, TIMEOUT, loopback_store

T = TypeVar("T")

_BUCKET = 1 << 26
_PULSE_SECONDS, _SILENCE_SECONDS = 5, 120


class ProcessGroup:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.is_main = self.rank == 0
        """Rank 0 alone writes the run folder and speaks to the user."""

    @classmethod
    def join(cls, kind: str) -> ProcessGroup:
        if "RANK" not in os.environ:
            return cls(torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu"))
        from accelerate import PartialState

        hosts_store = os.environ["RANK"] == "0" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        local = hosts_store and os.environ["MASTER_ADDR"] in LOOPBACK
        if local:
            held = loopback_store(int(os.environ["MASTER_PORT"]))
            os.environ["MASTER_PORT"] = str(held.port)  # given port 0, torch would open a store of its own
        state = PartialState(cpu=kind == "cpu", backend="gloo" if kind == "cpu" else "nccl", timeout=TIMEOUT)
        return cls(torch.device("cpu") if kind == "cpu" else state.device)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum over ranks, in place."""
        if self.size > 1:
            for bucket in tensor.view(-1).split(_BUCKET):
                dist.all_reduce(bucket)
        return tensor

    def all_reduce_max(self, *values: float) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float32, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def any(self, condition: bool) -> bool:
        """Whether it holds on at least one rank."""
        return bool(self.all_reduce_max(condition)[0])

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, tensor: Tensor | None, source: int = 0) -> Tensor:
        """The source rank's tensor, on every rank."""
        if self.size == 1 and tensor is not None:
            return tensor
        layout = None if tensor is None else (tensor.shape, tensor.dtype)
        layout = self.all_gather_object(layout)[source]
        assert layout, "the source rank has no tensor"
        if self.rank == source and tensor is not None:
            shared = tensor.to(self.device).contiguous()
        else:
            shared = torch.empty(layout[0], dtype=layout[1], device=self.device)
        dist.broadcast(shared, source)
        return shared

    def watch_neighbour(self, lost: Callable[[str], None]) -> Callable[[], None]:
        """NCCL waits in silence for a machine that has vanished, so each rank takes the next one's pulse."""
        done, neighbour = threading.Event(), (self.rank + 1) % self.size

        def watch() -> None:
            beats, heard = 0, time.monotonic()
            try:
                patience = datetime.timedelta(seconds=_SILENCE_SECONDS)
                store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=patience)
                while not done.wait(_PULSE_SECONDS) and time.monotonic() - heard < _SILENCE_SECONDS:
                    store.add(f"finetune/pulse/{self.rank}", 1)
                    if (now := store.add(f"finetune/pulse/{neighbour}", 0)) != beats:
                        beats, heard = now, time.monotonic()
                reason = f"rank {neighbour} has been silent for {_SILENCE_SECONDS} s"
            except RuntimeError as error:
                reason = f"the first node does not answer: {error}"
            if not done.is_set():
                lost(reason)

        threading.Thread(target=watch, daemon=True).start()
        return done.set
