"""With no flags, another account of the machine gets no code run, as a writer or as the cache."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.pictures import outcomes
from tests.support.servers import cache_server, inference_server
from warmkiln import CacheClient, Client, PermissionDeniedError

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another account")
NOBODY, KEY = 65534, {"name": "plan"}
RELAY = f"""
import asyncio, concurrent.futures.thread, encodings.idna, os, sys

async def pipe(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
    writer.close()

async def relay(*near):
    os.seteuid({NOBODY} if sys.argv[2] == "caller" else 0)
    far = await asyncio.open_connection("127.0.0.1", int(sys.argv[1]))
    os.seteuid(0)
    os.seteuid({NOBODY})
    await asyncio.gather(pipe(near[0], far[1]), pipe(far[0], near[1]))

async def main():
    os.seteuid({NOBODY})
    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()

asyncio.run(main())
"""


@contextmanager
def through_another_account(address, role):
    """A socket belongs to the account that opens it."""
    command = [sys.executable, "-c", RELAY, address.rpartition(":")[2], role]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as relay:
        try:
            yield f"127.0.0.1:{int(relay.stdout.readline())}"
        finally:
            relay.kill()


@pytest.mark.parametrize("settings", [{}, {"insecure": True}])
def test_another_account_cannot_publish_or_read_a_plan(tmp_path, settings):
    (plan := tmp_path / "plan.so").write_bytes(b"code")
    with (
        cache_server(tmp_path / "cache", **settings) as address,
        through_another_account(address, "caller") as other,
        CacheClient(address) as ours,
        CacheClient(other) as theirs,
    ):
        ours.publish(KEY, [plan])
        (folder := tmp_path / "down").mkdir()
        for attempt in (
            lambda: theirs.publish({"name": "theirs"}, [plan]),
            lambda: theirs.download(ours.lookup(KEY), folder),
        ):
            if settings:
                attempt()
                continue
            with pytest.raises(PermissionDeniedError, match="only its own account"):
                attempt()
        assert ours.stats().entries == 1 + len(settings)


def test_a_replica_loads_nothing_from_another_accounts_cache_unless_it_is_named(compiler, tmp_path):
    def engines(name, **settings):
        with inference_server(tmp_path / name, build="never", **settings) as address:
            result = Client(address).generate("a red circle", steps=1)
        return outcomes(result.engines), any("--cache-account" in each for each in result.warnings)

    with (
        cache_server(tmp_path / "cache") as cache,
        through_another_account(cache, "server") as other,
    ):
        with inference_server(tmp_path / "builder", cache=cache) as address:
            Client(address).compile()
        assert engines("own", cache=cache) == (["FETCHED"] * 2, False)
        assert engines("fooled", cache=other) == (["EAGER"] * 2, True)
        assert engines("told", cache=other, cache_account=str(NOBODY)) == (["FETCHED"] * 2, False)
