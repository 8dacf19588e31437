"""TLS, rotation, tokens and their rights."""

import asyncio
from contextlib import suppress

import pytest

from tests.support.certificates import Authority
from tests.support.servers import cache_server, eventually, inference_server
from warmkiln import (
    AsyncClient,
    Client,
    InvalidArgumentError,
    PermissionDeniedError,
    Tls,
    UnauthenticatedError,
    UnavailableError,
    WarmkilnError,
    cli,
)
from warmkiln.transport import INFERENCE_SERVICE
from warmkiln.v1 import inference_pb2
from warmkiln_service.config.settings import Settings

TOKENS = {name: f"{name}-0123456789abcdef" for name in ("generate", "compile", "reload")}


def trusting(authority, identity=()):
    return Tls(authority.file.read_bytes(), *(each.read_bytes() for each in identity))


def connects(address, tls, **options):
    with suppress(UnavailableError), Client(address, tls=tls, retries=0, **options) as kiln:
        return bool(kiln.list_models(timeout=30))
    return False


@pytest.fixture
def token_files(tmp_path):
    files = {name: tmp_path / f"{name}.token" for name in TOKENS}
    for name, file in files.items():
        file.write_text(f"# a comment\r\n{TOKENS[name]}\r\n", "utf-8-sig")
    return {f"{name}_token_file".removeprefix("generate_"): file for name, file in files.items()}


def test_each_token_has_its_own_rights_and_can_be_rotated(tmp_path, token_files, caplog):
    def allowed(token):
        kiln, outcomes = Client(address, token=token), []
        for call in (lambda: kiln.generate("", steps=1), kiln.compile, kiln.reload):
            try:
                outcomes.append(bool(call()))
            except (PermissionDeniedError, UnauthenticatedError) as error:
                outcomes.append(type(error))
        return outcomes

    denied, unknown = PermissionDeniedError, [UnauthenticatedError] * 3
    with inference_server(tmp_path, backend="eager", **token_files) as address:
        assert allowed(TOKENS["generate"]) == [True, denied, denied]
        assert allowed(TOKENS["compile"]) == [True, True, denied]
        assert allowed(TOKENS["reload"]) == [True, denied, True]
        other = "another-0123456789abcdef"
        assert allowed(None) == allowed(other) == unknown
        token_files["compile_token_file"].write_text(other)
        assert (allowed(other), allowed(TOKENS["compile"])) == ([True, True, denied], unknown)
        token_files["compile_token_file"].write_text("short")
        assert allowed(other) == [True, True, denied]
        assert "stays in use" in caplog.text

        bare = Client(address)._channel
        for method in inference_pb2.DESCRIPTOR.services_by_name["InferenceService"].methods:
            with pytest.raises(Exception, match="needs a token"):
                list(bare.unary_stream(f"/{INFERENCE_SERVICE}/{method.name}")(b""))
    assert not any(token in caplog.text for token in (*TOKENS.values(), other))


def test_certificates_and_the_clients_authority_rotate_with_no_restart(tmp_path):
    old, new = (Authority(tmp_path, name) for name in ("old", "new"))
    certificate, key = old.issue("server")
    (authorities := tmp_path / "clients.pem").write_bytes(old.file.read_bytes())
    first, second = trusting(old, old.issue("first")), trusting(new, new.issue("second"))
    tls = {"tls_cert": certificate, "tls_key": key, "tls_client_ca": authorities}
    with inference_server(tmp_path, backend="eager", **tls) as address:
        connected = Client(address, tls=first)
        assert connected.compile()
        assert not any(connects(address, each) for each in (None, trusting(old), second))
        next_certificate, next_key = new.issue("next")
        certificate.write_bytes(next_certificate.read_bytes())
        assert connects(address, first), "until the key follows, the old pair serves"
        next_key.replace(key)
        authorities.write_bytes(new.file.read_bytes())
        assert connects(address, second)
        assert not connects(address, first)
        assert not connects(address, trusting(new, old.issue("retired")))
        assert connected.generate("", steps=1).images


def test_every_client_takes_tls_and_a_token(tmp_path, token_files, capsys, monkeypatch):
    authority = Authority(tmp_path, "ca")
    (certificate, key), identity = authority.issue("server"), authority.issue("client")
    del token_files["token_file"]
    files = {"tls_cert": certificate, "tls_key": key, "tls_client_ca": authority.file}
    tls = trusting(authority, identity)

    async def reload():
        async with AsyncClient(address, tls=tls, token=TOKENS["reload"]) as kiln:
            return await kiln.reload()

    with inference_server(tmp_path, backend="eager", **files, **token_files) as address:
        assert Client(address, tls=tls).generate("", steps=1).images, "a certificate may generate"
        assert [each.name for each in asyncio.run(reload())] == ["demo"]
        monkeypatch.setenv("WARMKILN_SERVER_CA", str(authority.file))
        flags = [
            f"--server={address}",
            f"--client-cert={identity[0]}",
            f"--client-key={identity[1]}",
        ]
        assert cli.main(["reload", *flags]) == 1
        assert "reload_token_file" in capsys.readouterr().err
        assert cli.main(["reload", *flags, f"--token-file={token_files['reload_token_file']}"]) == 0
        assert capsys.readouterr().out.split()[-4:-1] == ["model", "demo", "unchanged"]


def test_a_replica_picks_up_its_rotated_token_for_the_cache(compiler, tmp_path, token_files):
    mine, accepted = token_files["token_file"], token_files["compile_token_file"]

    def warnings(width):
        return kiln.generate("", width=width, steps=1, miss_policy="wait").warnings

    with (
        cache_server(tmp_path / "cache", write_token_file=accepted) as cache,
        inference_server(tmp_path, cache=cache, cache_token_file=mine) as address,
        Client(address) as kiln,
    ):
        assert "UNAUTHENTICATED" in warnings(32)[0]
        mine.write_text(TOKENS["compile"])
        widths = iter(range(40, 4096, 8))
        eventually(lambda: not warnings(next(widths)), 60)


def test_plaintext_beyond_loopback_must_be_asked_for(caplog):
    with pytest.raises(InvalidArgumentError, match="--tls-cert and --tls-key, or --plaintext"):
        Settings().check_exposure("0.0.0.0:50051")
    with pytest.raises(WarmkilnError, match="contradict"):
        Settings(plaintext=True, tls_cert="a.crt").check_exposure("127.0.0.1:50051")
    Settings().check_exposure("127.0.0.1:50051")
    assert not caplog.text
    Settings(plaintext=True).check_exposure("0.0.0.0:50051")
    assert "anyone who can reach" in caplog.text
