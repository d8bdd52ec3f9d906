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
        (SLURM | {"SLURM_STEP_NUM_TASKS": "2"}, Topology(2, 1, "gpu03", 20007)),
        (
            SLURM | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"},
            Topology(2, 1, "gpu03", 20007, None, 3, 4, 1),
        ),
    ],
)
def test_the_environment_places_this_process(env, expected):
    assert find_topology(Launch(), env) == expected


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

    from finetune.launch.processes import agent, settings
    from tests import support

    plan, started = support.job_for(support.settings(launch__processes=2)).plan, []
    Path("accelerate.yaml").write_text(yaml.safe_dump(settings.accelerate_config(plan, Topology(nodes=2, node_rank=1))))
    monkeypatch.setattr(torchrun, "run", lambda arguments: started.append(torchrun.config_from_args(arguments)[0]))
    agent.launch(Path("mailbox"), Path("accelerate.yaml"), 29500)
    assert int(started[0].rdzv_configs["timeout"]) >= 6 * 3600
