"""What both ends of a connection must agree on."""

import re
from dataclasses import dataclass, field

INFERENCE_ADDRESS = "127.0.0.1:50051"
CACHE_ADDRESS = "127.0.0.1:50052"
HTTP_ADDRESS = "127.0.0.1:8080"
INFERENCE_SERVICE = "warmkiln.v1.InferenceService"
LIVENESS = "liveness"  # the name to give a health check
CHUNK_BYTES = 1 << 20
AFFINITY_HEADER = "x-warmkiln-affinity"
PUSHBACK_TRAILER = "grpc-retry-pushback-ms"  # what gRPC's own retry policies read
SEEDS = 2**53 - 2**32  # below this, a batch's seeds survive JSON and JavaScript
REQUEST_ID_HEADER = "x-request-id"
TOKEN_HEADER = "authorization"
FORWARDED_HEADERS = TOKEN_HEADER, REQUEST_ID_HEADER, "traceparent", "tracestate"  # by a relay
TOKEN = re.compile(r"[!-~]{16,4096}")
TOKEN_RULE = "16 to 4,096 printable ASCII characters, with no space"
MAX_LEASE_SECONDS = 600
MAX_RETRY_SECONDS = 24 * 3600
MAX_FAILURE_CHARACTERS = 4096
HEARTBEAT_SECONDS = 5  # the longest silence on a stream that waits for a build

CHANNEL_OPTIONS = (
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    # The default backs off to two minutes, and would miss a restarted server for that long.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    # Or else a new client inherits the back-off of an earlier one in the process.
    ("grpc.use_local_subchannel_pool", 1),
)
SERVER_OPTIONS = (
    # Or else a second server binds the same port without an error.
    ("grpc.so_reuseport", 0),
    # Or else the server drops a client that pings during a long build.
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
)


@dataclass(frozen=True)
class Tls:
    """One end's files, in PEM. A client with no `ca` trusts the public authorities."""

    ca: bytes | None = None
    certificate: bytes | None = None
    key: bytes | None = field(default=None, repr=False)
