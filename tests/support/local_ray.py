"""A real Ray instance that talks to nothing but this machine's loopback address.

Run as a script, it prints its address and lives until its standard input gives a line or closes.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator

#: Every process that starts or joins the instance needs these.
ENVIRONMENT = {
    # Despite its name, this holds on Linux too: bind to 127.0.0.1, and don't look for a route to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # A new instance asks for a token by default, but not every release's client sends one unasked.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


@contextlib.contextmanager
def local_ray() -> Iterator[tuple[str, int]]:
    """The instance's address, and the id of the process under which it runs."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with (
        tempfile.TemporaryDirectory(prefix="ray") as folder,  # short: it holds Unix sockets
        subprocess.Popen(
            [sys.executable, __file__, folder],
            env=environment | ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as head,
    ):
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:"), address
        try:
            yield address, head.pid
        finally:  # closing the pipe isn't enough, since a process that a test forked may hold it too
            print(file=head.stdin, flush=True)


def _serve(folder: str) -> None:
    import ray
    from ray._private.node import Node

    # With the dashboard and usage statistics off, this process would still ask the cloud providers'
    # metadata addresses where it runs. Tasks don't need it.
    assert callable(Node.start_api_server)
    Node.start_api_server = lambda *args, **kwargs: None
    context = ray.init(
        "local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # finding one would lead to a metadata request too
        include_dashboard=False,
        object_store_memory=100 << 20,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=folder,
    )
    print(context.address_info["gcs_address"], flush=True)
    sys.stdin.readline()
    ray.shutdown()


if __name__ == "__main__":
    _serve(sys.argv[1])
