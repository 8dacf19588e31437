"""`warmkiln cache keygen` and `warmkiln cache sign`"""

import os
from collections.abc import Sequence
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from warmkiln.cache_client import Hit
from warmkiln.cli import output
from warmkiln.cli.arguments import Parser, check_writable
from warmkiln.errors import AbortedError, InvalidArgumentError, UntrustedEntryError
from warmkiln.progress import progress_bar
from warmkiln.signatures import fingerprint
from warmkiln_cache.commands.connection import connect, connection_settings, parser_for
from warmkiln_hosting.credentials import private_pem, public_pem


def keygen(argv: Sequence[str]) -> None:
    parser = Parser("warmkiln cache keygen", "Make an Ed25519 key for signing cache entries.")
    parser.add_argument("name", metavar="NAME", help="writes NAME.key and NAME.pub")
    name = parser.parse_args(argv).name.removesuffix(".key")
    private, public = (Path(f"{name}.{suffix}").expanduser() for suffix in ("key", "pub"))
    for path in (private, public):
        check_writable("NAME", path)
        if os.path.lexists(path):
            raise InvalidArgumentError(f"{path} exists, and is left alone: choose another NAME")
    key = Ed25519PrivateKey.generate()
    with open(private, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(private_pem(key))
    public.write_bytes(public_pem(key.public_key()))
    print(f"made the key {fingerprint(key.public_key().public_bytes_raw())}")
    print(f"{private}: secret. Give it to replicas that build, as --signing-key")
    print(f"{public}: give it to every replica, as --trusted-keys")


def sign(argv: Sequence[str]) -> None:
    parser = parser_for(
        "cache sign",
        "Sign with --signing-key each entry that one of --trusted-keys has signed, so that the\n"
        "old key can be retired with no rebuild. Unsigned entries are never signed.",
        with_keys=True,
    )
    given = parser.parse_args(argv)
    chosen = connection_settings(given)
    if not chosen.signing_key or not chosen.trusted_keys:
        parser.error("give the new key as --signing-key, and the old as --trusted-keys")
    signed = left = 0
    with connect(given) as cache, progress_bar() as bar:
        for entry in bar.track(list(cache.entries()), description="signing"):
            try:
                if isinstance(found := cache.lookup(entry.manifest.key.fields, peek=True), Hit):
                    cache.sign(found)
                    signed += 1
            except (UntrustedEntryError, AbortedError) as error:
                output.warn(f"{entry.key_digest[:12]} is left as it is: {error}")
                left += 1
    print(f"{signed} entries signed, {left} left as they were")
