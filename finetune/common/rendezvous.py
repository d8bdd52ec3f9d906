"""Where the ranks of a job meet. The launcher's agent and the ranks themselves must agree on it."""

from __future__ import annotations

import datetime
import socket
from typing import Any

LOOPBACK = ("127.0.0.1", "localhost")
# Long, because another node may still be tokenizing or loading. The parent's stall guard ends a real hang.
TIMEOUT = datetime.timedelta(hours=6)


def loopback_store(port: int = 0) -> Any:
    """torch's store listens on every interface. It reuses this one instead, for as long as the result is held."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", port))
    port = listener.getsockname()[1]
    options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": listener.detach()}
    return TCPStore("127.0.0.1", port, is_master=True, **options)
