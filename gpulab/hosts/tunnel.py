"""A port on this machine's loopback that leads to a port on a host's loopback."""

import contextlib
import select
import socket
import socketserver
import threading
from collections.abc import Iterator

import paramiko

LOOPBACK = "127.0.0.1"
CHUNK = 1 << 16


class _Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64  # a browser opens many connections at once


@contextlib.contextmanager
def forward(transport: paramiko.Transport, here: int, there: int) -> Iterator[None]:
    """Fabric's own tunnel ends for good at the first connection that fails."""

    class Connection(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with (
                contextlib.suppress(OSError, EOFError, paramiko.SSHException),
                transport.open_channel("direct-tcpip", (LOOPBACK, there), (LOOPBACK, here)) as far,
            ):
                _relay(self.request, far)

    with _Listener((LOOPBACK, here), Connection) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            listener.shutdown()


def _relay(near: socket.socket, far: paramiko.Channel) -> None:
    ends: list[socket.socket | paramiko.Channel] = [near, far]
    while True:
        for source in select.select(ends, [], [])[0]:
            data = source.recv(CHUNK)
            if not data:
                return
            (far if source is near else near).sendall(data)
