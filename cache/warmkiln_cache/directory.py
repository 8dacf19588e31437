"""Where a cache lives, who owns it, and the private socket on which its owner answers."""

import os
from pathlib import Path
from urllib.parse import quote

from warmkiln_cache.storage import FORMAT_NAME, FORMAT_VERSION
from warmkiln_hosting.files import FolderLock, claim_folder

_SOCKET = "socket"
_MAX_SOCKET_PATH_BYTES = 100


class CacheDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        claim_folder(self.path, FORMAT_NAME, FORMAT_VERSION)
        self.lock = FolderLock(self.path)
        self.socket_file = self.path / _SOCKET

    @property
    def socket_address(self) -> str:
        path = os.fsencode(self.socket_file)
        if len(path) > _MAX_SOCKET_PATH_BYTES:  # the system's limit; name the same file briefly
            path = f"/proc/self/fd/{self.lock.descriptor}/{_SOCKET}".encode()
        return f"unix:{quote(path)}"

    def close(self) -> None:
        self.lock.close()
