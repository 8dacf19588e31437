import codecs
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from tests.support.certificates import Authority
from tests.support.servers import cache_server, in_background
from warmkiln import (
    AbortedError,
    CacheClient,
    InvalidArgumentError,
    PermissionDeniedError,
    UnauthenticatedError,
    UnavailableError,
    UntrustedEntryError,
    manifests,
    signatures,
)
from warmkiln.cache_client import Hit
from warmkiln.v1 import cache_pb2 as pb
from warmkiln.v1 import cache_pb2_grpc
from warmkiln_cache.server import embedded_cache
from warmkiln_cache.settings import CacheSettings, ConnectionSettings
from warmkiln_hosting.credentials import private_pem, public_pem

KEY = {"name": "plan"}
READ, WRITE, NEW_WRITE = "reader-0123456789", "writer-0123456789", "rotated-0123456789"
OURS, THEIRS = (Ed25519PrivateKey.from_private_bytes(bytes([n]) * 32) for n in (1, 2))
FOR_READERS = {"Lookup", "ReadBlob", "FindMissingBlobs", "ListEntries", "GetStats"}
FOR_READERS |= {"ReportDemand", "GetDemand"}
METHODS = pb.DESCRIPTOR.services_by_name["CacheService"].methods


@pytest.fixture
def tokens(tmp_path):
    (tmp_path / "read").write_text(READ)
    (tmp_path / "write").write_text(f"# the old one\n{WRITE}\n\n{NEW_WRITE}\n")
    return {"read_token_file": tmp_path / "read", "write_token_file": tmp_path / "write"}


def connect(address, **settings):
    return ConnectionSettings(**settings).connect(address, 10)


def test_every_rpc_checks_its_right(tmp_path, tokens):
    def code(method, token):
        call = getattr(cache_pb2_grpc.CacheServiceStub(channel), method.name)
        request = getattr(pb, method.input_type.name)()
        headers = [("authorization", f"Bearer {token}")] if token else []
        try:
            reply = call(iter([request]) if method.client_streaming else request, metadata=headers)
            list(reply) if method.server_streaming else None
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    admitted = {"OK", "INVALID_ARGUMENT", "DATA_LOSS"}  # the requests are empty
    with cache_server(tmp_path, **tokens) as address, grpc.insecure_channel(address) as channel:
        for method in METHODS:
            assert {code(method, token) for token in (None, WRITE[:-1])} == {"UNAUTHENTICATED"}
            assert {code(method, token) for token in (WRITE, NEW_WRITE)} <= admitted
            denied = {"PERMISSION_DENIED"}
            assert code(method, READ) in (admitted if method.name in FOR_READERS else denied)


def test_a_reader_can_watch_and_report_damage_but_remove_nothing_sound(tmp_path, tokens):
    with cache_server(tmp_path, **tokens) as address:
        writer, reader = (CacheClient(address, token=token) for token in (WRITE, READ))
        hit = writer.publish(KEY, [tokens["read_token_file"]])
        assert next(reader.acquire_build(KEY, "me", watch_only=True)).published == hit.digest
        assert not reader.invalidate(hit, only_if_damaged=True)
        with pytest.raises(PermissionDeniedError):
            reader.invalidate(hit)
        with pytest.raises(UnauthenticatedError, match="--cache-token-file"):
            CacheClient(address).stats()
        with in_background(embedded_cache(tmp_path)) as socket:
            assert CacheClient(socket).lookup(KEY) == hit


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_admits_only_the_right_ends(tmp_path, tokens, mutual):
    ours, theirs = Authority(tmp_path, "ours"), Authority(tmp_path, "theirs")
    server = dict(zip(("tls_cert", "tls_key"), ours.issue("server"), strict=True))
    server |= {"tls_client_ca": ours.file if mutual else None}
    client, stranger = (
        {"cache_ca": ours.file, "cache_client_cert": files[0], "cache_client_key": files[1]}
        for files in (ours.issue("client"), theirs.issue("stranger"))
    )
    refused = [{}, {"cache_tls": True}, client | {"cache_ca": theirs.file}]
    refused += [{"cache_ca": ours.file}, stranger] if mutual else []
    with cache_server(tmp_path, write_token_file=tokens["write_token_file"], **server) as address:
        hit = connect(address, cache_token=WRITE, **client).publish(KEY, [])
        for settings in refused:
            with pytest.raises(UnavailableError):
                connect(address, cache_token=WRITE, **settings).lookup(KEY)
        if mutual:  # a certificate alone may read
            assert connect(address, **client).lookup(KEY) == hit
        with pytest.raises(PermissionDeniedError if mutual else UnauthenticatedError):
            connect(address, **client).publish(KEY, [])


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1"])
def test_listening_beyond_loopback_takes_credentials_or_a_flag(tmp_path, tokens, caplog, host):
    with (
        pytest.raises(InvalidArgumentError, match="--insecure"),
        cache_server(tmp_path, f"{host}:0"),
    ):
        pass
    assert not (tmp_path / "cache").exists()
    CacheSettings(listen=f"{host}:0", insecure=True).access()
    assert "run their code" in caplog.text
    with pytest.raises(InvalidArgumentError, match=r"in the clear: .* or --plaintext"):
        CacheSettings(listen=f"{host}:0", **tokens).access()
    CacheSettings(listen=f"{host}:0", plaintext=True, **tokens).access()


@contextmanager
def lying_cache(sealed):
    class Liar(cache_pb2_grpc.CacheServiceServicer):
        def Lookup(self, request, context):
            return pb.LookupResponse(manifest=sealed)

    server = grpc.server(ThreadPoolExecutor(1))
    cache_pb2_grpc.add_CacheServiceServicer_to_server(Liar(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield CacheClient(f"127.0.0.1:{port}", trusted_keys=[OURS.public_key()])
    finally:
        server.stop(None)


def sealed(key=KEY, signers=(OURS,), **metadata):
    return signatures.signed(manifests.seal(manifests.new_manifest(key, [], metadata)), signers)


def with_signatures_of(forged, real):
    forged.signatures.extend(real.signatures)
    return forged


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (sealed(signers=()), "is not signed"),
        (sealed(signers=[THEIRS]), "no trusted key"),
        (sealed({"name": "other"}), "another key"),
        (with_signatures_of(sealed(signers=()), sealed({"name": "other"})), "does not match"),
        (with_signatures_of(sealed(signers=(), a="b"), sealed()), "does not match"),
    ],
)
def test_the_client_does_not_take_the_caches_word(answer, message):
    with lying_cache(answer) as cache, pytest.raises(UntrustedEntryError, match=message):
        cache.lookup(KEY)


def test_one_trusted_signature_among_others_is_enough():
    with lying_cache(sealed(signers=[THEIRS, OURS])) as cache:
        assert isinstance(cache.lookup(KEY), Hit)


@given(st.data())
def test_no_bit_of_a_signed_manifest_can_change(data):
    entry = sealed(note="x")
    changed = bytearray(entry.manifest)
    changed[data.draw(st.integers(0, len(changed) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    entry.manifest = bytes(changed)
    with pytest.raises(UntrustedEntryError):
        signatures.check_signed(entry, [OURS.public_key()])


def test_what_is_signed_is_spelled_out_here():
    """If this fails, entries that are already signed would no longer be trusted."""
    entry = sealed()
    OURS.public_key().verify(
        entry.signatures[0].signature, b"warmkiln manifest v1\0" + entry.manifest
    )


def test_signing_again_spares_a_newer_entry(tmp_path):
    with cache_server(tmp_path) as address, CacheClient(address, signing_keys=[OURS]) as cache:
        old, new = (cache.publish(KEY, [], {"build": name}) for name in ("old", "new"))
        with pytest.raises(AbortedError):
            cache.sign(old)
        assert cache.lookup(KEY) == new


SAVINGS = {
    "windows": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "powershell": lambda text: text.encode("utf-16"),
    "indented": lambda text: ("# ours\n\n  " + text.replace("\n", " \n  ")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_files_work_as_people_save_them(tmp_path, tokens, saving):
    authority = Authority(tmp_path, "ours")
    certificate, key = authority.issue("both")
    (signing := tmp_path / "signing").write_bytes(private_pem(OURS))
    (trusted := tmp_path / "trusted").write_bytes(public_pem(OURS.public_key()) * 2)
    (token := tmp_path / "token").write_text(WRITE + "\n")
    for file in tmp_path.iterdir():
        file.write_bytes(SAVINGS[saving](file.read_text()))
    tls = {"tls_cert": certificate, "tls_key": key, "tls_client_ca": authority.file}
    client = {"cache_ca": authority.file, "cache_client_cert": certificate, "cache_client_key": key}
    with cache_server(tmp_path / "data", **tokens, **tls) as address:
        writer = connect(address, cache_token_file=token, signing_key=signing, **client)
        assert writer.publish(KEY, []) == connect(address, trusted_keys=trusted, **client).lookup(
            KEY
        )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cache_token_file", b"\n", "holds no token"),
        ("cache_token_file", b"hunter2", "line 1 no token of 16"),
        ("cache_token_file", f"{READ}\n{WRITE}".encode(), "several tokens"),
        ("trusted_keys", b"", "holds no public key"),
        ("trusted_keys", private_pem(OURS), "but a private key"),
        ("trusted_keys", (public_pem(OURS.public_key()) * 2)[:-30], "cut short"),
        ("signing_key", public_pem(OURS.public_key()), "but a public key"),
        ("signing_key", private_pem(OURS).replace(b"MC4", b"!!!"), "damaged"),
        ("cache_ca", b"hunter2", "holds no certificate"),
        ("cache_client_key", b"", "go together"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_bad_file_is_named_and_never_quoted(tmp_path, name, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(
        InvalidArgumentError, match=f"--{name.replace('_', '-')}.*{message}"
    ) as caught:
        connect("127.0.0.1:1", **{name: tmp_path / "file"})
    assert "hunter2" not in str(caught.value)


def test_a_certificate_with_another_key_or_a_key_of_another_kind_is_refused(tmp_path):
    authority = Authority(tmp_path, "ours")
    (certificate, _), (_, key) = authority.issue("a"), authority.issue("b")
    with pytest.raises(InvalidArgumentError, match=r"--tls-key.*not the key"):
        CacheSettings(tls_cert=certificate, tls_key=key).tls()
    with pytest.raises(InvalidArgumentError, match="not Ed25519"):
        connect("127.0.0.1:1", signing_key=key)
