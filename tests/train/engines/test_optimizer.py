import pytest
import torch
from torch import nn

from finetune.config.schema import Train
from finetune.train.engines.base import make_optimizer
from tests.support import ROOT


@pytest.mark.parametrize(("optimizer", "groups"), [("adamw_8bit", 3), ("adamw", 2)])
def test_no_zero2_partition_passes_what_bitsandbytes_can_count(optimizer, groups):
    """Seven billion weights on two ranks."""
    shapes = [(14336, 4096), (4096,)] * 120
    parameters = [nn.Parameter(torch.empty(shape, device="meta")) for shape in shapes]
    found = make_optimizer(parameters, Train(optimizer=optimizer, weight_decay=0.1), flattened_over=2).param_groups
    assert len(found) == groups
    assert sorted(id(each) for group in found for each in group["params"]) == sorted(map(id, parameters))
    assert all(group["weight_decay"] == 0.1 * (each.ndim > 1) for group in found for each in group["params"])
    assert optimizer == "adamw" or max(sum(each.numel() for each in group["params"]) for group in found) / 2 < 2**31


@pytest.mark.slow
@pytest.mark.parametrize(("built_for", "used"), [("cpu", True), ("cuda", False)])
def test_deepspeeds_cpu_adam_is_used_only_where_it_would_not_be_compiled_again(monkeypatch, built_for, used):
    from deepspeed import git_version_info

    from finetune.train.engines.zero import _cpu_adam_is_built

    monkeypatch.setitem(git_version_info.installed_ops, "cpu_adam", True)
    monkeypatch.setattr(git_version_info, "accelerator_name", built_for)
    assert _cpu_adam_is_built() == used


def test_the_image_compiles_nothing_for_the_machine_that_builds_it():
    lines = [line for line in (ROOT / "Dockerfile").read_text().splitlines() if not line.startswith("#")]
    assert "ARG GPU_EXTRAS=" in lines and not any("DS_BUILD" in line for line in lines)
