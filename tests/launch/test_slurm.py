"""`finetune submit`, against a real one-node SLURM on the loopback interface."""

import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

import finetune
from tests.launch.processes.test_processes import assert_finished, free_port, job
from tests.support import command, needs, settings, tiny, wait_for

NASTY = 'It\'s $(touch pwned) `touch pwned`; "so"\n#SBATCH --nodes=9'

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={root}
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000 State=UNKNOWN
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout


@pytest.fixture
def cluster(monkeypatch):
    needs("slurmctld")
    if os.geteuid():
        pytest.skip("slurmd needs root")
    with tempfile.TemporaryDirectory() as root, open(f"{root}/log", "w") as log:  # noqa: PTH123
        host, ports = socket.gethostname().partition(".")[0], [free_port(), free_port()]
        Path(root, "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, root=root))
        Path(root, "key").write_bytes(os.urandom(64))
        monkeypatch.setenv("SLURM_CONF", f"{root}/slurm.conf")
        files = [
            f"--{option}={root}/{name}"
            for option, name in {
                "socket": "munge.socket",
                "key-file": "key",
                "pid-file": "munge.pid",
                "seed-file": "seed",
            }.items()
        ]
        daemons = [subprocess.Popen(["munged", "--foreground", "--force", *files], stderr=log)]
        try:
            wait_for(Path(root, "munge.socket").exists, 20)
            daemons += [subprocess.Popen([daemon, "-D"], stdout=log, stderr=log) for daemon in ("slurmctld", "slurmd")]
            wait_for(lambda: "idle" in slurm("sinfo"), 60)
            yield
            slurm("scancel", "--partition=main")
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


def test_the_script_is_sized_from_the_plan_and_text_stays_text():
    overrides = {
        "model.name": tiny(),
        "launch.nodes": 2,
        "slurm.account": "lab",
        "slurm.container": "my image.sif",
        "data.system": NASTY,
    }
    script = finetune.submit("qwen2_7b_lora_ddp", overrides=overrides | {"data.max_length": 256}, dry_run=True).script
    directives = script.partition("\n\n")[0]
    assert all(
        f"#SBATCH --{line}\n" in directives
        for line in ("nodes=2", "gpus-per-node=8", "account=lab", "signal=B:USR1@300")
    )
    assert "apptainer run --nv" in script and "'my image.sif'" in script and "nodes=9" not in directives
    assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0
    assert not list(Path().iterdir())
    for key, value in {"slurm.partition": "a\n#SBATCH -N9", "slurm.time": "2", "train.lr": 1}.items():
        with pytest.raises(finetune.UsageError, match=key):
            finetune.submit(overrides=settings() | {key: value}, dry_run=True)


def test_the_warning_leaves_time_to_write_the_checkpoint(monkeypatch, capsys):
    from finetune.launch import slurm
    from finetune.prepare import pipeline as prepare

    mixtral = finetune.plan("mixtral8x7b_full_zero3")
    assert 255 < mixtral.memory.checkpoint_gib < 270
    monkeypatch.setattr(prepare, "plan_with_alternatives", lambda _: mixtral)
    monkeypatch.setattr(slurm, "check_disk", lambda *_: ())

    def warning(**overrides):
        script = finetune.submit(overrides=settings(hardware="8xa100_80gb", **overrides), dry_run=True).script
        return int(script.partition("signal=B:USR1@")[2].split()[0])

    assert 1300 < warning() < 2400 and not capsys.readouterr().err
    assert warning(slurm__signal_seconds=300) == 300 and "before its checkpoint" in capsys.readouterr().err
    with pytest.raises(finetune.ConfigError, match="slurm.time"):
        warning(slurm__time="00:20:00")


@pytest.mark.slow
def test_a_warned_job_saves_requeues_and_finishes_and_a_guards_stop_does_not_requeue(cluster):
    def state(number):
        return dict(field.partition("=")[::2] for field in slurm("scontrol", "show", "job", number).split())

    number = (
        command("submit", *job(train__save_every=1), f"description={NASTY}").stdout.split("Submitted")[1].split()[1]
    )
    wait_for(lambda: finetune.Run("run").metrics)
    slurm("scancel", "--batch", "--signal=USR1", number)
    wait_for(lambda: (state(number)["Restarts"], state(number)["JobState"]) == ("1", "PENDING"), 60)
    assert finetune.Run("run").status == "stopped"
    time.sleep(2)  # slurmd refuses a credential issued within the second in which it revoked the job's last one
    slurm("scontrol", "update", f"JobId={number}", "StartTime=now")
    wait_for(lambda: state(number)["JobState"] == "COMPLETED" or "held" in state(number)["Reason"])
    assert state(number)["JobState"] == "COMPLETED", state(number)
    assert_finished()
    assert "Resuming after step" in Path(f"run/logs/slurm-{number}.log").read_text() and not Path("pwned").exists()

    number = finetune.submit(overrides=settings(method="full", train__lr=1e-30)).job_id
    wait_for(lambda: state(number)["JobState"] == "FAILED")
    assert (state(number)["ExitCode"], state(number)["Restarts"]) == ("3:0", "0")
