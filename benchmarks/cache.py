"""The cache service on loopback: lookups among many entries, streaming, and memory for a big blob.

Servers and clients are separate processes. Run nothing else. It needs 16 GiB in the temp folder.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc

from warmkiln import CacheClient, manifests
from warmkiln.cache_client import Hit, Miss
from warmkiln.transport import CHUNK_BYTES
from warmkiln.v1 import cache_pb2 as pb
from warmkiln.v1 import cache_pb2_grpc
from warmkiln_cache.directory import CacheDirectory
from warmkiln_cache.storage import BLOBS, MANIFESTS, place
from warmkiln_hosting.allocator import keep_freed_memory
from warmkiln_service.bench.memory import counter
from warmkiln_service.system.processes import ServerProcess

COUNTS = 10_000, 100_000
MODELS_ON_A_PLAN = 10
SPAWN = multiprocessing.get_context("spawn")


def digest(text: object) -> str:
    return hashlib.sha256(str(text).encode()).hexdigest()


def engine_key(number: int) -> dict[str, str]:
    """With as many fields as a real one. Every entry has its own model hash, the worst case."""
    plan = number // MODELS_ON_A_PLAN
    varying = {
        "component": ("denoiser", "vae_decoder")[plan % 2],
        "width": str(256 + 64 * (plan // 2 % 20)),
        "height": str(256 + 64 * (plan // 40 % 20)),
        "batch": str(1 + plan // 800 % 4),
        "architecture": digest(plan // 3200),
        "model_hash": digest(number),
    }
    return varying | {f"constant_{field}": digest(field)[:32] for field in range(13)}


def populate(data_dir: Path, count: int) -> None:
    """Writes the stored format itself, because 100,000 synced commits would take too long."""
    directory = CacheDirectory(data_dir / "cache")
    directory.close()

    def put(folder: str, name: str, data: bytes) -> None:
        path = directory.path / place(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    for number in range(count):
        texts = [f"{number // MODELS_ON_A_PLAN}-{part}" for part in range(3)]
        blobs = [pb.BlobRef(name=text, digest=digest(text), size=len(text)) for text in texts]
        for blob in blobs if number % MODELS_ON_A_PLAN == 0 else ():
            put(BLOBS, blob.digest, blob.name.encode())
        key = engine_key(number)
        sealed = manifests.seal(manifests.new_manifest(key, blobs, {"build_seconds": "100"}))
        put(MANIFESTS, manifests.key_digest(key), sealed.SerializeToString())


def cache_process(data_dir: Path, *flags: str) -> ServerProcess:
    data_dir.mkdir(exist_ok=True)
    return ServerProcess(("cache", "serve", *flags), data_dir, data_dir / "log")


def lookups(home: Path, calls: int) -> list[dict[str, object]]:
    """The two caches take turns call by call, so that both meet the same noise."""
    rows, clients, servers, chance = {}, {}, {}, random.Random(0)
    with ExitStack() as stack:
        for count in COUNTS:
            populate(home / str(count), count)
            started = time.perf_counter()
            with cache_process(home / str(count)):
                rows[count] = {"entries": count, "start_without_index_s": since(started)}
            started = time.perf_counter()
            servers[count] = stack.enter_context(cache_process(home / str(count)))
            rows[count]["start_s"] = since(started)
            clients[count] = stack.enter_context(CacheClient(servers[count].address))
            assert clients[count].stats().entries == count
        os.sync()
        times = {(count, kind): [] for count in COUNTS for kind in ("hit", "miss")}
        for _ in range(calls):
            for (count, kind), taken in times.items():
                key = engine_key(chance.randrange(count))
                if kind == "miss":
                    key[changed := chance.choice(["width", "height", "batch", "model_hash"])] = "7"
                started = time.perf_counter()
                found = clients[count].lookup(
                    key, same_fields=["component"], present_fields=["model_hash"]
                )
                taken.append(1000 * (time.perf_counter() - started))
                assert isinstance(found, Hit) if kind == "hit" else found == Miss((changed,))
        for (count, kind), taken in times.items():
            rows[count][f"{kind}_median_ms"] = round(statistics.median(taken), 2)
            rows[count][f"{kind}_p99_ms"] = round(statistics.quantiles(taken, n=100)[-1], 2)
            rows[count][f"{kind}_worst_ms"] = round(max(taken), 2)
            rows[count]["peak_rss_bytes"] = counter(servers[count].process.pid, "VmHWM")
    return list(rows.values())


def since(started: float) -> float:
    return round(time.perf_counter() - started, 2)


class Bare(cache_pb2_grpc.CacheServiceServicer):
    """The same messages and hashing, from memory to nowhere."""

    def WriteBlob(self, requests, context):
        found = hashlib.sha256()
        for request in requests:
            found.update(request.data)
        return pb.WriteBlobResponse()

    def ReadBlob(self, request, context):
        chunk = pb.ReadBlobResponse(data=os.urandom(CHUNK_BYTES))
        return (chunk for _ in range(request.offset // CHUNK_BYTES))


def serve_bare(ports) -> None:
    keep_freed_memory()  # as the cache does
    server = grpc.server(ThreadPoolExecutor(2))
    cache_pb2_grpc.add_CacheServiceServicer_to_server(Bare(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    ports.put(port)
    server.wait_for_termination()


def bare_round_trip(port: int, size: int) -> tuple[float, float]:
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        stub, chunk = cache_pb2_grpc.CacheServiceStub(channel), os.urandom(CHUNK_BYTES)
        started = time.perf_counter()
        stub.WriteBlob(pb.WriteBlobRequest(data=chunk) for _ in range(size // CHUNK_BYTES))
        written, found = time.perf_counter(), hashlib.sha256()
        for response in stub.ReadBlob(pb.ReadBlobRequest(offset=size)):
            found.update(response.data)
        return written - started, time.perf_counter() - written


def fill(file: Path, size: int) -> None:
    with file.open("wb") as output:
        chunk = os.urandom(CHUNK_BYTES)
        output.writelines(chunk for _ in range(size // CHUNK_BYTES))
    os.sync()


def round_trip(address: str, home: Path, size: int) -> tuple[float, float, int]:
    """Seconds in and out, and this process's peak memory. The digest is worked out beforehand."""
    with tempfile.TemporaryDirectory(dir=home) as folder, CacheClient(address) as cache:
        file, key = Path(folder, "plan.so"), {"name": uuid.uuid4().hex}
        fill(file, size)
        hit = cache.seal(manifests.new_manifest(key, manifests.describe_files([file])))
        started = time.perf_counter()
        cache.store(hit, [file])
        writing = time.perf_counter() - started
        file.unlink()
        started = time.perf_counter()
        cache.download(hit, Path(folder))
        reading = time.perf_counter() - started
        cache.remove(manifests.key_digest(key))
    return writing, reading, counter(os.getpid(), "VmHWM")


def streams(home: Path, rounds: int, size: int = 1 << 30) -> dict[str, object]:
    ports = SPAWN.Queue()
    bare = SPAWN.Process(target=serve_bare, args=[ports], daemon=True)
    bare.start()
    port = ports.get()
    with cache_process(home / "streams") as server:
        pairs = [
            (bare_round_trip(port, size), round_trip(server.address, home, size))
            for _ in range(rounds)
        ]
    bare.kill()
    results = {
        way: {
            "bare_mb_per_s": [round(size / theirs[at] / 1e6) for theirs, _ in pairs],
            "cache_mb_per_s": [round(size / ours[at] / 1e6) for _, ours in pairs],
            "ratio": round(statistics.median(theirs[at] / ours[at] for theirs, ours in pairs), 2),
        }
        for at, way in enumerate(("in", "out"))
    }
    started = time.perf_counter()
    fill(home / "plain", size)
    return results | {"disk_mb_per_s": round(size / since(started) / 1e6)}


def memory(home: Path, *flags: str, size: int = 5 << 30) -> dict[str, object]:
    with cache_process(home / "big", *flags) as server, ProcessPoolExecutor(1, SPAWN) as client:
        writing, reading, peak = client.submit(round_trip, server.address, home, size).result()
        return {
            "blob_bytes": size,
            "in_s": round(writing, 1),
            "out_s": round(reading, 1),
            "client_peak_rss_bytes": peak,
            "server_peak_rss_bytes": counter(server.process.pid, "VmHWM"),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("lookups", "streams", "memory", "memory_on_s3"))
    parser.add_argument("--calls", type=int, default=20_000, help="of each kind, to each cache")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--store", help="also send the big blob through this s3://BUCKET/PREFIX")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        parts = {
            "lookups": lambda: lookups(home, given.calls),
            "streams": lambda: streams(home, given.rounds),
            "memory": lambda: memory(home),
            "memory_on_s3": lambda: given.store and memory(home, f"--store={given.store}"),
        }
        results = {name: run() for name, run in parts.items() if given.only in (None, name)}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
