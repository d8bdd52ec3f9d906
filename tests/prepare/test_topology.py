import os
import socket
from pathlib import Path

import pytest

import finetune
from finetune.config.schema import Launch
from finetune.prepare.topology import Topology, find_topology

MEETING = {"MASTER_ADDR": "head", "MASTER_PORT": "7"}
SLURM = {
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[03-04,9],x1",
    "SLURM_NODEID": "1",
    "SLURM_JOB_ID": "1",
    "SLURM_STEP_ID": "0",
}
KUBEFLOW = MEETING | {"RANK": "1", "WORLD_SIZE": "8", "PET_NPROC_PER_NODE": "4"}
NODE_1 = Topology(2, 1, "gpu03", 20007)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8"}, Topology()),
        (
            MEETING | {"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"},
            Topology(2, 0, "head", 7, None, 5, 8, 1),
        ),
        (MEETING | {"RANK": "2", "WORLD_SIZE": "3"}, Topology(3, 2, "head", 7)),
        ({"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "head"}, Topology(2, 1, "head", 29500)),
        (KUBEFLOW | {"PET_NNODES": "2"}, Topology(2, 1, "head", 7, slots=4)),
        (KUBEFLOW | {"PET_NNODES": "1:3"}, Topology(2, 1, "head", 7, slots=4)),
        (KUBEFLOW | {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "auto"}, Topology(2, 1, "head", 7)),
        (SLURM | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PTY_PORT": "9", "SLURM_TASK_PID": str(os.getpid())}, NODE_1),
        (SLURM | {"SLURM_STEP_NUM_TASKS": "2"}, Topology(2, 1, "gpu03", 20007)),
        (
            SLURM | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"},
            Topology(2, 1, "gpu03", 20007, None, 3, 4, 1),
        ),
    ],
)
def test_the_environment_places_this_process(env, expected):
    assert find_topology(Launch(), env) == expected


@pytest.mark.parametrize("env", [{"PET_NNODES": "2:4"}, MEETING | {"RANK": "one", "WORLD_SIZE": "2"}])
def test_variables_that_place_nothing_are_refused(env):
    with pytest.raises(finetune.ConfigError):
        find_topology(Launch(), env)


@pytest.mark.parametrize(("visible", "device"), [(1, "0"), (4, "3")])
def test_a_task_that_sees_only_its_own_card_uses_the_first(visible, device):
    from finetune.launch.settings import environment
    from tests import support

    job = support.job_for(support.settings())
    plan = job.plan.replace(world_size=4, hardware=job.plan.hardware.replace(kind="cuda", count=visible))
    assert environment(job.replace(plan=plan), Topology(rank=3, ranks=4, local_rank=3))["LOCAL_RANK"] == device


def test_a_host_file_places_this_machine():
    Path("hosts").write_text(f"# the cluster\nhead slots=4\n\n{socket.gethostname()} slots=4\n")
    assert find_topology(Launch(hostfile="hosts"), {}) == Topology(2, 1, "head", 29500, slots=4)
    Path("hosts").write_text("head slots=4\nother slots=4\n")
    with pytest.raises(finetune.ConfigError, match="launch.node_rank"):
        find_topology(Launch(hostfile="hosts"), {})
    with pytest.raises(finetune.ConfigError, match="launch.address"):
        find_topology(Launch(nodes=2), {})


@pytest.mark.slow
def test_a_node_waits_for_the_others_for_as_long_as_a_download_may_take(monkeypatch):
    import yaml
    from torch.distributed import run as torchrun

    from finetune.launch import agent, settings
    from tests import support

    plan, started = support.job_for(support.settings(launch__processes=2)).plan, []
    Path("accelerate.yaml").write_text(yaml.safe_dump(settings.accelerate_config(plan, Topology(nodes=2, node_rank=1))))
    monkeypatch.setattr(torchrun, "run", lambda arguments: started.append(torchrun.config_from_args(arguments)[0]))
    agent.launch(Path("mailbox"), Path("accelerate.yaml"), 29500)
    assert int(started[0].rdzv_configs["timeout"]) >= 6 * 3600
