"""Callers in a config file, and their tokens."""

import pytest

from tests.support.callers import token_file, token_of
from warmkiln import InvalidArgumentError
from warmkiln_hosting.tokens import digest
from warmkiln_service.commands.serve import settings_reader
from warmkiln_service.config.callers import Grant

ALICE = '[callers.alice]\ntoken_file = "alice.token"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, *flags):
        for name in ("alice", "bob"):
            token_file(tmp_path, name)
        (file := tmp_path / "kiln.toml").write_text(text)
        return settings_reader([f"--config={file}", *flags])()

    return read


def test_a_caller_has_its_settings_and_an_unset_list_grants_nothing(read):
    text = ALICE + 'weight = "3"\nmax_stored_size = "1GiB"\nmodels = [" sd* "]\n'
    alice = read(text).rights().holder_of(digest(token_of("alice"))).caller
    assert (alice.name, alice.weight, alice.settings.max_stored_size) == ("alice", 3, 1 << 30)
    assert "sdxl" in alice.grant("models")
    assert not any("sdxl" in alice.grant(each) for each in ("loras", "embeddings", "add_ons"))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('token_file = "bob.token"\n' + ALICE, "move them to the token_file of a"),
        (ALICE + '[callers.bob]\ntoken_file = "alice.token"', "alice and bob have the same token"),
        ("[callers]\n", "would let anyone in"),
        ("[callers.alice]\nweight = 1", "alice has no token_file"),
        ('[callers.alice]\ntoken_file = "none"', "callers.alice.token_file"),
        ('[callers]\nalice = "alice.token"', "write alice as a table"),
        ('[[callers]]\nname = "alice"', r"write each as a table \[callers.NAME\]"),
        ('[callers.acme.com]\ntoken_file = "alice.token"', "a name with a dot needs quotes"),
        ('[callers."a\\nb"]\ntoken_file = "alice.token"', "printable"),
        (ALICE + 'lora = ["a"]', "did you mean 'loras'"),
        (ALICE + 'models = "a, b"', "alice.models: give a list of patterns"),
        (ALICE + 'models = [""]', "alice.models: a pattern has 1 to"),
        (ALICE + "weight = 0", "alice.weight"),
        (ALICE + "weight = true", "alice.weight"),
        (ALICE + "weight = nan", "alice.weight"),
        (ALICE + "device_seconds_per_hour = 0", "alice.device_seconds_per_hour"),
        (ALICE + "max_requests = 0", "alice.max_requests"),
        ('jobs_database = "postgres://kiln:hunter2@db/jobs"', "give --results-store s3://"),
        ('jobs_database = "postgresql://db/a"\nresults_store = "file:///a"', "--results-store s3"),
        ('jobs_database = "mysql://kiln:hunter2@db/jobs"', "write it as postgresql://"),
        ('results_store = "results"', "write it as s3://"),
    ],
)
def test_what_is_wrong_is_refused_at_start(read, text, said):
    with pytest.raises(InvalidArgumentError, match=said) as refusal:
        read(text)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("pattern", "name", "is_granted"),
    [
        ("acme/*", "acme/styles/ink", True),
        ("acme/*", "acme2/ink", False),
        ("acme/*", "Acme/ink", False),
        ("ink [v2]", "ink [v2]", True),
        ("caf\u00e9/*", "cafe\u0301/ink", True),
    ],
)
def test_patterns(pattern, name, is_granted):
    assert (name in Grant("a", (pattern,))) is is_granted


def test_tokens_rotate_whatever_has_become_of_anothers_file(read, tmp_path):
    tokens = read(ALICE + '[callers.bob]\ntoken_file = "bob.token"').rights()

    def owner(name):
        holder = tokens.holder_of(digest(token_of(name)))
        return holder and holder.caller.name

    (tmp_path / "bob.token").unlink()
    (tmp_path / "alice.token").write_text(token_of("new"))
    assert [owner(each) for each in ("alice", "new", "bob")] == [None, "alice", "bob"]
    (tmp_path / "bob.token").write_text(token_of("new"))
    assert [owner(each) for each in ("bob", "new")] == [None, None]
