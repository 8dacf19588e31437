"""A real S3 server, SeaweedFS, on loopback."""

import json
import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.programs import find_program
from tests.support.servers import eventually, free_ports

BUCKET = "kiln"
_ACCESS_KEY, _SECRET_KEY = "tests", "not-a-secret"


@contextmanager
def seaweedfs(home):
    """Yields the AWS_* variables with which to reach BUCKET."""
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    keys = [{"accessKey": _ACCESS_KEY, "secretKey": _SECRET_KEY}]
    identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = {
        **ports,
        "dir": ".",
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 64,
        "volume.minFreeSpace": "0",
        "volume.preStopSeconds": 0,
    }
    command = [
        find_program("weed", "seaweedfs"),
        "server",
        *(f"-{name}={value}" for name, value in flags.items()),
    ]
    with (home / "log").open("wb") as log:
        # By default the first write waits for seven volumes to be made.
        environment = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        process = subprocess.Popen(command, cwd=home, env=environment, stdout=log, stderr=log)

    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": _ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET_KEY,
        "AWS_REGION": "us-east-1",
    }

    def can_store():
        assert process.poll() is None, (home / "log").read_text()[-2000:]
        with suppress(BaseError, OSError):  # the first write makes the bucket, and is slow
            config = {name.lower(): value for name, value in variables.items()}
            return S3Store(BUCKET, config=config, client_options={"allow_http": True}).put(
                "ready", b"1"
            )

    try:
        eventually(can_store)
        yield variables
    finally:
        process.kill()
        process.wait()
        for port in ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()
