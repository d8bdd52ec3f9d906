"""`accelerate launch`, bound to our parent's life and, on one machine, to the loopback interface."""

from __future__ import annotations

import gc
import os
import signal
import sys
from pathlib import Path

import yaml

from finetune.common.lifeline import die_with_parent
from finetune.common.rendezvous import LOOPBACK, TIMEOUT, loopback_store
from finetune.common.upstream import let_accelerate_use_a_held_port
from finetune.messages.events import STOP_SIGNALS, Exited, Mailbox


def main(mailbox: Path, settings_file: Path) -> int:
    die_with_parent(int(os.environ["FINETUNE_PARENT"]))
    os.environ["FINETUNE_PARENT"] = str(os.getpid())
    # On these, torch's agent would kill the ranks before they have saved.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    gc.disable()  # little but the libraries' lasting objects is made here, and walking those takes a second
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    settings = yaml.safe_load(settings_file.read_text())
    port = settings["main_process_port"]
    if settings["machine_rank"] == 0 and settings["main_process_ip"] in LOOPBACK:
        store = loopback_store(port)  # port 0 takes a free one and holds it, so two runs cannot collide
        port = store.port
        let_accelerate_use_a_held_port()
    try:
        launch(mailbox, settings_file, port)
    except ChildFailedError as failed:
        for rank, failure in failed.failures.items():
            Mailbox(mailbox, f"rank-{rank}").post(Exited(failure.exitcode))
        return 1
    return 0


def launch(mailbox: Path, settings_file: Path, port: int) -> None:
    from accelerate.commands.launch import launch_command, launch_command_parser

    arguments = ["--config_file", str(settings_file), "--main_process_port", str(port)]
    # torch's agent would give up after 900 s, while another node may still be downloading.
    arguments += ["--rdzv_conf", f"timeout={TIMEOUT.total_seconds():.0f}"]
    gc.freeze()
    gc.enable()
    launch_command(launch_command_parser().parse_args([*arguments, "-m", "finetune.train.rank", str(mailbox)]))


if __name__ == "__main__":
    os._exit(main(Path(sys.argv[1]), Path(sys.argv[2])))
