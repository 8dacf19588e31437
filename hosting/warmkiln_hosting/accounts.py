"""Which of this machine's accounts is at the other end of a loopback connection."""

import ipaddress
import os
import pwd
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from warmkiln.errors import InvalidArgumentError, quoted

_ESTABLISHED, _LISTENING = "01", "0A"
_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


class _Socket(NamedTuple):
    host: _Address
    state: str
    other_port: int
    uid: int


def trusted_uids(account: str = "") -> frozenset[int]:
    """This process's, root's, which can do anything anyway, and that of a name or a number."""
    try:
        named = (
            [int(account) if account.isdecimal() else pwd.getpwnam(account).pw_uid]
            if account
            else []
        )
    except (KeyError, ValueError):
        raise InvalidArgumentError(
            f"this machine has no account {quoted(account)}: give its name or its number"
        ) from None
    return frozenset([os.geteuid(), 0, *named])


def caller_is_trusted(peer: str, port: int) -> bool:
    """`peer` is gRPC's name for a caller of this port. False if the kernel does not say."""
    host, _, its_port = unquote(peer).partition(":")[2].rpartition(":")
    wanted = _plain(ipaddress.ip_address(host.strip("[]"))), _ESTABLISHED, port
    owners = {each.uid for each in _sockets_on(int(its_port)) if each[:3] == wanted}
    return bool(owners) and owners <= trusted_uids()


def server_is_trusted(port: int, uids: frozenset[int]) -> bool:
    """Whether only these accounts serve that port on loopback."""
    local = [
        each for each in _sockets_on(port) if each.host.is_loopback or each.host.is_unspecified
    ]
    return any(each.state == _LISTENING for each in local) and {each.uid for each in local} <= uids


def _sockets_on(port: int) -> Iterator[_Socket]:
    """Only open ones: the kernel lists a closed one as root's."""
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError):
            for line in Path("/proc/net", table).read_text().splitlines()[1:]:
                _, own, other, state, *_, uid = line.split()[:8]
                host, its_port = own.split(":")
                if int(its_port, 16) == port and state in (_ESTABLISHED, _LISTENING):
                    yield _Socket(_address(host), state, int(other[-4:], 16), int(uid))


def _address(digits: str) -> _Address:
    words = (int(digits[at : at + 8], 16) for at in range(0, len(digits), 8))
    return _plain(ipaddress.ip_address(b"".join(each.to_bytes(4, sys.byteorder) for each in words)))


def _plain(address: _Address) -> _Address:
    return getattr(address, "ipv4_mapped", None) or address
