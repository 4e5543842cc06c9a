"""A proxy in front of a server, which cuts its streams as its death would."""

import socket
import threading
from contextlib import contextmanager, suppress


class Cutter:
    def __init__(self, server):
        self.cuts = []  # for each stream to come, the number of events that are let through
        self._port, self._listener = server.port, socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"

    @contextmanager
    def running(self):
        _start(self._accept)
        with self._listener:
            yield self
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._port))
                _start(self._pass_on, client, server)
                _start(self._pass_on, server, client)

    def _pass_on(self, source, sink):
        left = None
        with suppress(OSError):
            while left != 0 and (data := source.recv(1 << 16)):
                if b"content-type: text/event-stream" in data:
                    left = self.cuts.pop(0) if self.cuts else None
                if left is not None:
                    *events, rest = data.split(b"\n\n")
                    whole = b"".join(event + b"\n\n" for event in events[:left])
                    left = max(0, left - len(events))
                    data = whole + rest if left else whole
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()


def _start(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()
