"""`finetune submit`, against a real SLURM with two nodes on the loopback interface."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import finetune
from finetune.data.tokens.chat import PLAIN
from finetune.launch import slurm
from tests.launch.test_processes import assert_finished, free_port, job
from tests.support import command, needs, settings, tiny, wait_for

NASTY = 'It\'s $(touch pwned) `touch pwned`; "so"\n#SBATCH --nodes=9'

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={root}
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
SelectType=select/{select}
SelectTypeParameters=CR_Core
GresTypes=gpu
NodeName=DEFAULT CPUs=8 RealMemory=16000 Features=fast Gres=gpu:t4:1
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=main Nodes=ALL Default=YES State=UP
"""
# The older plugin, while SLURM has it, since that one knows --gres and not --gpus-per-node.
SELECT = "cons_res" if any(Path("/usr/lib").glob("*/slurm*/select_cons_res.so")) else "cons_tres"
DAEMONS = ["slurmctld"], ["slurmd", "-N", "n1"], ["slurmd", "-N", "n2"]


def scheduler(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout


def state(number):
    return dict(field.partition("=")[::2] for field in scheduler("scontrol", "show", "job", number).split())


def release(number):
    time.sleep(2)  # slurmd refuses a credential issued within the second in which it revoked the job's last one
    scheduler("scontrol", "update", f"JobId={number}", "StartTime=now")


@pytest.fixture
def cluster(monkeypatch):
    needs("slurmctld")
    if os.geteuid():
        pytest.skip("slurmd needs root")
    with tempfile.TemporaryDirectory() as root, open(f"{root}/log", "w") as log:  # noqa: PTH123
        host, ports = socket.gethostname().partition(".")[0], [free_port() for _ in range(3)]
        Path(root, "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, root=root, select=SELECT))
        Path(root, "gres.conf").write_text("Name=gpu Type=t4 File=/dev/null\n")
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
            daemons += [subprocess.Popen([*words, "-D"], stdout=log, stderr=log) for words in DAEMONS]
            wait_for(lambda: scheduler("sinfo", "--Node").count("idle ") == 2, 30)
            yield
            scheduler("scancel", "--partition=main")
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
        for line in ("nodes=2", "gres=gpu:8", "export=ALL", "account=lab", "signal=B:USR1@300")
    )
    assert "apptainer run --nv" in script and "'my image.sif'" in script and "nodes=9" not in directives
    assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0
    assert not list(Path().iterdir())
    for key, value in {"slurm.partition": "a\n#SBATCH -N9", "slurm.time": "2", "train.lr": 1}.items():
        with pytest.raises(finetune.UsageError, match=key):
            finetune.submit(overrides=settings() | {key: value}, dry_run=True)


def test_a_container_is_given_all_that_the_job_reads(monkeypatch, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    for name in ("templates", "data"):
        (elsewhere / name).mkdir()
    (elsewhere / "templates/t.jinja").write_text(PLAIN)
    Path("rows.csv").symlink_to(shutil.copy(settings()["data.path"], elsewhere / "data"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(elsewhere / "hub"))
    keys = {
        "slurm__container": "a.sif",
        "model__chat_template": elsewhere / "templates/t.jinja",
        "data__path": "rows.csv",
    }
    script = finetune.submit(overrides=settings(**keys), dry_run=True).script
    assert all(f" --bind={elsewhere / name} " in script for name in ("templates", "data", "hub"))
    assert "/container:/cache " in script and re.search(f"mkdir -p .* {elsewhere}/hub ", script)


def test_a_users_directive_takes_the_place_of_ours_unless_the_script_needs_it():
    def script(options):
        return finetune.submit(overrides=settings(hardware="1xt4", slurm__options=options), dry_run=True).script

    own = script("--mem-per-gpu=9G --gpus-per-node=t4:1 --exclusive")
    assert "--mem=" not in own and "--gres" not in own and "#SBATCH --exclusive\n" in own
    assert "unset SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU " in own and "gpu:1,tmp:9" in script("--gres=tmp:9")
    for options in ("--nodes=3", "--signal=KILL", "-N9", ["--comment=a\n#SBATCH -N9"]):
        with pytest.raises(finetune.ConfigError, match="slurm.options"):
            script(options)


def test_the_warning_leaves_time_to_write_the_checkpoint(monkeypatch, capsys):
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
def test_a_warned_job_saves_requeues_and_finishes(cluster):
    number = (
        command("submit", *job(train__save_every=1), f"description={NASTY}").stdout.split("Submitted")[1].split()[1]
    )
    wait_for(lambda: finetune.Run("run").metrics)
    scheduler("scancel", "--batch", "--signal=USR1", number)
    wait_for(lambda: (state(number)["Restarts"], state(number)["JobState"]) == ("1", "PENDING"), 60)
    assert finetune.Run("run").status == "stopped"
    release(number)
    wait_for(lambda: state(number)["JobState"] == "COMPLETED" or "held" in state(number)["Reason"])
    assert state(number)["JobState"] == "COMPLETED", state(number)
    assert_finished()
    assert "Resuming after step" in Path(f"run/logs/slurm-{number}.log").read_text() and not Path("pwned").exists()


def stand_in(name, program, **overrides):
    """Submits the real script, with a shell program in the place of finetune."""
    script = finetune.submit(overrides=settings(output=name, **overrides), dry_run=True).script
    Path(name, "logs").mkdir(parents=True)
    Path(name, "job.sh").write_text(
        script.replace(f"{sys.executable} -P -m finetune", shlex.join(["bash", "-c", program]))
    )
    return scheduler("sbatch", "--parsable", f"{name}/job.sh").strip()


@pytest.mark.slow
def test_the_script_under_a_real_scheduler(cluster, monkeypatch):
    def ended(number):
        wait_for(lambda: state(number)["JobState"] in ("COMPLETED", "FAILED"), 40)
        return state(number)["ExitCode"], state(number)["Restarts"]

    monkeypatch.setattr(slurm, "_LINGER_SECONDS", 1)
    for name, value in {"SLURM_MEM_PER_CPU": "100", "SLURM_MEM_PER_GPU": "100", "SLURM_EXPORT_ENV": "NONE"}.items():
        monkeypatch.setenv(name, value)
    two = {"launch__nodes": 2, "slurm__options": "--constraint=fast --comment=a,b"}
    saving = stand_in("saving", '[ "$SLURM_NODEID" = 1 ] || { sleep 2; touch "$FINETUNE_REFUSAL.saved"; }', **two)
    assert ended(saving) == ("0:0", "0") and any(Path("saving/launch").glob("*.saved"))
    assert (state(saving)["Features"], state(saving)["Comment"]) == ("fast", "a,b")
    assert ended(stand_in("refused", '[ "$SLURM_NODEID" = 1 ] && exit 2; sleep 300', **two)) == ("2:0", "0")

    ending = stand_in("ending", "trap 'sleep 1; touch saved; exit 143' TERM; touch waiting; sleep 300 & wait")
    wait_for(Path("waiting").exists, 40)
    scheduler("scancel", "--signal=TERM", ending)
    assert ended(ending)[1] == "0" and Path("saved").exists()

    card = {"hardware": "1xt4", "slurm__gpu_type": "t4", "slurm__signal_seconds": 2}
    stuck = stand_in("stuck", "trap '' USR1; touch started; sleep 300", **card)
    for attempt in (1, 2):
        wait_for(Path("started").exists, 40)
        Path("started").unlink()
        scheduler("scancel", "--batch", "--signal=USR1", stuck)
        if attempt == 1:
            wait_for(lambda: (state(stuck)["Restarts"], state(stuck)["JobState"]) == ("1", "PENDING"), 40)
            release(stuck)
    assert ended(stuck) == ("3:0", "1") and "no new checkpoint" in Path(f"stuck/logs/slurm-{stuck}.log").read_text()

    # In the shell of `srun --pty` this process is alone; the tasks of an srun typed there are ranks.
    probe = (
        "import os; from finetune.prepare.topology import *; print('ranks', find_topology(Launch(), os.environ).ranks)"
    )
    probe = shlex.join([sys.executable, "-c", probe])
    shell = f'[ "$SLURM_PROCID" != 0 ] || {{ {probe} >alone; srun --overlap -n2 {probe} >nested; true; }}'
    for name in ("SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU", "SLURM_EXPORT_ENV"):
        monkeypatch.delenv(name)
    _, terminal = os.openpty()
    subprocess.run(["srun", "-N1", "-n2", "--pty", "bash", "-c", shell], stdin=terminal, stdout=terminal, timeout=60)
    assert (Path("alone").read_text(), Path("nested").read_text()) == ("ranks None\n", "ranks 2\n" * 2)
