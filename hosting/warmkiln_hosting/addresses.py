"""HOST:PORT, and why one cannot be listened on."""

import errno
import ipaddress
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from warmkiln.errors import FailedPreconditionError, quoted


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise ValueError(f"{quoted(address)} is not HOST:PORT, such as 127.0.0.1:50051")
    return match[1], int(match[2])


def is_loopback(address: str, flag: str = "--listen") -> bool:
    """By what the host resolves to: a name such as 127.example.com can be anything."""
    with binding(address, flag):
        found = socket.getaddrinfo(split_address(address)[0].strip("[]"), None)
    return all(ipaddress.ip_address(each[4][0]).is_loopback for each in found)


@contextmanager
def binding(address: str, flag: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            advice = f"the port is in use. Stop what is using it, or pick another with {flag}"
        else:
            advice = f"{error}. Give {flag} an address of this machine"
        raise FailedPreconditionError(f"cannot listen on {address}: {advice}") from None


def probe(host: str, port: int) -> None:
    """gRPC does not say why a bind failed, and is content with any one of a name's addresses."""
    failures = []
    candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, *_, address in candidates:
        try:
            socket.create_server(address, family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise
            failures.append(error)
    if len(failures) == len(candidates):
        raise failures[0]
