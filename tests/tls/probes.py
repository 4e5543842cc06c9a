"""What a server with TLS shows to different callers."""

import copy
import socket
import ssl
from contextlib import contextmanager, suppress
from dataclasses import replace

from kvrelay.core.tls import dialling
from kvrelay.core.urls import port_of
from kvrelay.launch.host import reserve_port


def certificate_of(url, tls):
    """None if there is no handshake, as in the middle of a renewal."""
    with (
        suppress(OSError),
        socket.create_connection(("127.0.0.1", port_of(url)), 30) as plain,
        dialling(tls).wrap_socket(plain, server_hostname="127.0.0.1") as secure,
    ):
        return secure.getpeercert(binary_form=True)


def status_as_client(url, tls, shown=None):
    """Of /health, or None if it hangs up. The client has only the certificate that is `shown`."""
    context = ssl.create_default_context(cafile=tls.ca_file)
    if shown:
        context.load_cert_chain(shown.cert_file, shown.key_file)
    with (
        socket.create_connection(("127.0.0.1", port_of(url)), 30) as plain,
        context.wrap_socket(plain, server_hostname="localhost") as secure,
        suppress(ssl.SSLError, ConnectionError, IndexError),
    ):
        secure.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        return int(secure.recv(100).split()[1])


def without_tls(config):
    config = copy.deepcopy(config)
    config.tls = config.context_servers.tls = config.generation_servers.tls = None
    return config


@contextmanager
def coordinator_without_tls(cluster):
    """A second one, for the same workers."""
    launch = cluster.coordinator.launch
    file, config = launch.config_file.with_stem("clear"), without_tls(launch.config)
    launch = replace(launch, config=config, config_file=file, log_file=file.with_suffix(".log"))
    with reserve_port() as holder:
        url = f"http://127.0.0.1:{holder.getsockname()[1]}"
        server = replace(cluster.coordinator, url=url, admin_url=url, launch=launch)
        server.start()
        try:
            yield server
        finally:
            server.kill()
