"""`warmkiln jobs`, against real servers."""

import json
from pathlib import Path

import pytest

from tests.support.servers import inference_server

FLAGS = "--size=64x64", "--steps=1", "--seed=3"


def test_submit_saves_what_generate_does_and_both_show_the_usage(warmkiln):
    flags = "a red circle", *FLAGS, "--batch=2"
    for status, out, _ in (
        warmkiln("generate", *flags, "--out=direct.jpg"),
        warmkiln("jobs", "submit", *flags, "--out=job.jpg"),
    ):
        assert (status, "-1.jpg (seed 4," in out, "seconds, 8,192 pixels" in out) == (0, True, True)
    for at in "01":
        assert Path(f"job-{at}.jpg").read_bytes() == Path(f"direct-{at}.jpg").read_bytes()


def test_a_job_is_followed_shown_listed_and_saved_later(warmkiln, tmp_path):
    submit = "jobs", "submit", "x", *FLAGS, "--format=webp", "--idempotency-key=[red]mine"
    (job,) = warmkiln(*submit)[1].split()
    status, out, error = warmkiln("jobs", "watch", job)
    assert (status, out.splitlines()[0], error.split()[-1]) == (0, f"{job}: succeeded", "succeeded")
    assert json.loads(warmkiln(*submit, "--json")[1])["id"] == job
    assert "4,096 pixels" in warmkiln("jobs", "get", job)[1]
    assert "[red]mine" in warmkiln("jobs", "list", "--state=succeeded")[1]
    assert f"{job}: succeeded" in warmkiln("jobs", "cancel", job)[1]
    assert "end --out in .webp" in warmkiln("jobs", "get", job, "--out=x.png")[2]
    assert [warmkiln("jobs", each, job, "--save")[0] for each in ("get", "watch")] == [0, 0]
    assert {path.name for path in tmp_path.iterdir()} == {"warmkiln-3.webp", "warmkiln-3.2.webp"}


def test_a_file_of_prompts_becomes_jobs_once(warmkiln):
    Path("prompts.txt").write_text('a\n{"prompt": "b", "width": 65}\na\n')
    submit = "jobs", "submit", "--from=prompts.txt", *FLAGS, "--idempotency-key=file"
    status, out, error = first = warmkiln(*submit)
    assert (status, "width is 65" in error, "2 submitted, 1 refused" in error) == (1, True, True)
    assert warmkiln(*submit) == first
    ids = [line.split()[-1] for line in out.splitlines()]
    _, listed, warning = warmkiln("jobs", "list", "--limit=1", "--json")
    assert ([job["id"] for job in json.loads(listed)], "--limit" in warning) == (ids[1:], True)
    assert [warmkiln("jobs", "watch", job)[0] for job in ids] == [0, 0]


def test_a_watch_fails_unless_its_job_succeeds(warmkiln, compiler, tmp_path, monkeypatch):
    compiler.may_finish.clear()
    with inference_server(tmp_path / "data") as address:
        monkeypatch.setenv("WARMKILN_SERVER", address)
        (failed,) = warmkiln("jobs", "submit", "x", *FLAGS, "--miss-policy=fail")[1].split()
        status, out, error = warmkiln("jobs", "watch", failed, "--json")
        assert (status, json.loads(out)["state"]) == (1, "JOB_STATE_FAILED")
        assert "no engine is ready" in error
        (held,) = warmkiln("jobs", "submit", "x", *FLAGS, "--miss-policy=wait")[1].split()
        warmkiln("jobs", "cancel", held)
        status, out, _ = warmkiln("jobs", "watch", held)
        assert (status, out.splitlines()[0]) == (1, f"{held}: cancelled")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sumbit"], "did you mean 'submit'"),
        (["submit"], "give a prompt"),
        (["submit", "x", "--size=100x100"], "the nearest is 104"),
        (["submit", "x", "--preview=p.jpg"], "--preview"),
        (["submit", "x", "--out=no/x.png"], "a folder that exists"),
        (["submit", "x", "--out=x.png", "--format=jpeg"], "leave --format out"),
        (["submit", "--from=x.txt", "--save"], "leave out --save"),
        (["get", "x", "--out=x.gif"], ".png, .jpg or .webp"),
        (["watch", "x", "--save", "--json"], "leave one out"),
        (["cancel", "none"], "job"),
        (["list", "--state=done"], "succeeded"),
    ],
)
def test_a_failure_is_one_clear_line(warmkiln, words, message):
    status, out, error = warmkiln("jobs", *words)
    assert (bool(status), out, error.count("\n")) == (True, "", 1)
    assert message in error
