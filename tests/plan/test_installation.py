"""Cards, drivers and installations that this machine does not have, as their tools would report them."""

import json
import subprocess
from importlib import metadata

import pytest

import finetune
from finetune.config.compose import compose
from finetune.guards import doctor
from finetune.plan import hardware
from finetune.plan.hardware import GIB, described, detect
from finetune.prepare.pipeline import plan_only
from finetune.prepare.topology import Topology

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.fixture
def machine(monkeypatch):
    def install(*cards, architectures=CUDA_13, cuda="13.0", driver="580.65.06"):
        def run(command, **_):
            report = json.dumps({"cards": cards, "architectures": architectures, "cuda": cuda})
            said = driver if command[0] == "nvidia-smi" else report
            return subprocess.CompletedProcess(command, "finetune.model.timing" in command, said, "")

        monkeypatch.setattr(hardware.shutil, "which", lambda name: name)
        monkeypatch.setattr(subprocess, "run", run)

    return install


def card(name, capability, gib, used=0.5):
    return {"name": name, "capability": capability, "total": gib * GIB, "free": (gib - used) * GIB}


def test_identical_nodes_reach_one_plan_whatever_else_is_on_their_cards(machine):
    config, plans = compose(None, {"model": "mistral7b", "data.max_length": 8192}), {}
    for used in (0.5, 3):
        machine(card("NVIDIA GeForce RTX 4090", 8.9, 23.5, used))
        plans[used] = [plan_only(config, Topology(nodes=nodes)).execution for nodes in (1, 2)]
    assert plans[0.5][0] != plans[3][0] and plans[0.5][1] == plans[3][1]


def test_a_card_that_torch_has_no_code_for_is_refused_with_the_build_that_works(machine):
    machine(card("Tesla V100-SXM2-16GB", 7.0, 15.7))
    with pytest.raises(finetune.UsageError, match=r"(?s)no code for the Tesla V100.*\+cu126"):
        detect()
    (devices,) = (check for check in doctor.examine().checks if check.name == "Devices")
    assert devices.status == "fault" and "cu126" in devices.fix


@pytest.mark.parametrize(
    ("capability", "architectures", "runs"),
    [
        (8.9, CUDA_13, True),
        (7.0, ["sm_70", "sm_90a"], True),
        (12.0, ["sm_70", "sm_90"], False),
        (12.0, ["sm_90", "compute_90"], True),
        (8.0, ["sm_86", "compute_86"], False),
        (9.4, ["gfx942"], True),
    ],
)
def test_which_code_runs_on_which_card(machine, capability, architectures, runs):
    machine(card("A card", capability, 16), architectures=architectures)
    if runs:
        assert detect().capability == capability
    else:
        with pytest.raises(finetune.UsageError, match="no code for"):
            detect()


@pytest.mark.parametrize(
    ("cuda", "driver", "said"),
    [
        ("13.0", "550.54.15", "needs driver 580, and this is 550. Install torch"),
        ("13.0", "470.82.01", "Update the driver"),
        (None, "580.65.06", "built without CUDA"),
    ],
)
def test_why_torch_sees_no_gpu(machine, cuda, driver, said):
    machine(cuda=cuda, driver=driver)
    assert said in detect().notes[0]


def test_a_mig_slice_has_its_own_memory_and_its_share_of_the_card(machine):
    machine(card("NVIDIA A100-SXM4-80GB MIG 2g.20gb", 8.0, 19.5))
    plan, whole = finetune.plan(overrides={"model": "mistral7b"}), described("a100_80gb")
    assert plan.fits and plan.memory.usable_gib == 19.5
    assert plan.hardware.tflops == pytest.approx(whole.tflops * 2 / 7)
    assert plan.hardware.rates.memory_gbps == pytest.approx(whole.rates.memory_gbps / 4, rel=0.02)
    on_whole = finetune.plan(overrides={"model": "mistral7b", "hardware": "a100_80gb"})
    assert plan.speed.tokens_per_second < on_whole.speed.tokens_per_second / 3


def test_several_mig_slices_are_not_joined(machine):
    machine(*[card("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 9.0, 9.5)] * 2)
    with pytest.raises(finetune.ConfigError, match="NCCL cannot join"):
        finetune.plan(overrides={"model": "opt125m"})
    assert finetune.plan(overrides={"model": "opt125m", "launch.processes": 1}).fits


@pytest.mark.parametrize(("installed", "usable"), [({"flash-attn": "2.8.3"}, True), ({"flash-attn-4": "4.0"}, False)])
def test_only_flash_attn_2_is_planned_for(monkeypatch, installed, usable):
    def version(name):
        if name not in installed:
            raise metadata.PackageNotFoundError(name)
        return installed[name]

    monkeypatch.setattr(metadata, "version", version)
    assert hardware.has_flash_attn() == usable
