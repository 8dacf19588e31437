"""How a command reaches the inference service."""

import argparse
import os
from pathlib import Path

from warmkiln import credentials
from warmkiln.cli.arguments import Parser
from warmkiln.client import Client
from warmkiln.retries import DEFAULT_RETRIES
from warmkiln.transport import INFERENCE_ADDRESS

_VARIABLES = "WARMKILN_SERVER_"
_FILES = {
    "token_file": f"holds the bearer token, unless ${_VARIABLES}TOKEN does",
    "ca": "use TLS, and trust this authority",
    "client_cert": "a certificate for mutual TLS",
    "client_key": "its private key",
}


def add_flags(parser: Parser) -> None:
    parser.add_address("server", "the inference service", INFERENCE_ADDRESS)
    has_tls = os.environ.get(f"{_VARIABLES}TLS", "").strip().lower() not in ("", "0", "false", "no")
    meaning = f"use TLS with the public authorities (default: ${_VARIABLES}TLS)"
    parser.add_argument("--tls", action="store_true", default=has_tls, help=meaning)
    meaning = "further attempts, if the server is busy or away (default: %(default)s)"
    parser.add_argument("--retries", type=int, default=DEFAULT_RETRIES, metavar="N", help=meaning)
    for name, meaning in _FILES.items():
        parser.add_argument(
            "--" + name.replace("_", "-"),
            type=Path,
            metavar="FILE",
            default=os.environ.get(_VARIABLES + name.upper()) or None,
            help=f"{meaning} (default: ${_VARIABLES}{name.upper()})",
        )


def connect(given: argparse.Namespace) -> Client:
    token = os.environ.get(f"{_VARIABLES}TOKEN", "").strip() or None
    if given.token_file:
        token = credentials.read_token(given.token_file, "--token-file")
    ca, certificate, key = files = given.ca, given.client_cert, given.client_key
    tls = credentials.read_tls(ca, certificate, key, ("--ca", "--client-cert", "--client-key"))
    secured = tls if given.tls or any(files) else None
    return Client(given.server, token=token, tls=secured, retries=given.retries)
