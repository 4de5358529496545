"""The socket and its TLS. Both are made before the model loads, so that a mistake shows at once."""

import contextlib
import ipaddress
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path

from ferrule.errors import FerruleError, describe
from ferrule.server.config import HttpConfig


@contextlib.contextmanager
def bound(config: HttpConfig) -> Iterator[socket.socket]:
    """It does not listen yet, so clients are turned away until the server is ready."""
    place = config.uds or f"{config.host} port {config.port}"
    try:
        listener = _bind_path(Path(config.uds)) if config.uds else _bind(config.host, config.port)
    except (OSError, UnicodeError) as error:
        raise FerruleError(f"cannot listen on {place} ({describe(error)}): name another") from None
    try:
        yield listener
    finally:
        listener.close()
        if config.uds:
            Path(config.uds).unlink(missing_ok=True)


def tls_context(config: HttpConfig) -> ssl.SSLContext | None:
    if not config.ssl_certfile:
        if config.ssl_keyfile or config.ssl_ca_certs or config.ssl_cert_reqs:
            raise FerruleError("TLS needs --ssl-certfile too")
        return None
    if config.ssl_cert_reqs and not config.ssl_ca_certs:
        raise FerruleError("--ssl-cert-reqs needs --ssl-ca-certs")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
    try:
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile)
        if config.ssl_ca_certs:
            context.load_verify_locations(config.ssl_ca_certs)
    except OSError as error:
        files = filter(None, [config.ssl_certfile, config.ssl_keyfile, config.ssl_ca_certs])
        raise FerruleError(f"cannot use {', '.join(files)} for TLS: {describe(error)}") from None
    return context


def address_of(listener: socket.socket, is_secure: bool) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port, *_ = listener.getsockname()
    return f"http{'s' * is_secure}://{f'[{host}]' if ':' in host else host}:{port}"


def is_local(listener: socket.socket) -> bool:
    name = listener.getsockname()
    return listener.family == socket.AF_UNIX or ipaddress.ip_address(name[0]).is_loopback


def _bind(host: str, port: int) -> socket.socket:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    family, kind, protocol, _, address = min(found)  # IPv4, for a name that has both
    listener = socket.socket(family, kind, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(address)
    return listener


def _bind_path(path: Path) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as probe:
        if path.is_socket() and probe.connect_ex(str(path)):
            path.unlink()  # left by a server that was killed
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    return listener
