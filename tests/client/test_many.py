"""`warmkiln generate --from`, and many calls at once."""

import asyncio
import io
import json
import sys

import pytest

from tests.support.servers import inference_server
from tests.support.zoo import photo
from warmkiln import AsyncClient, Client, InvalidArgumentError, cli
from warmkiln.cli.request_files import read_entries

SMALL = "--steps=1", "--size=32x32", "--seed=1"
LINES = "a red circle", "", '{"prompt": "é", "batch_size": 2, "image_format": "jpeg"}', "{red|blue}"


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    limits = {"max_running_requests": 2, "max_queued_requests": 6}
    with inference_server(tmp_path_factory.mktemp("narrow"), backend="eager", **limits) as address:
        yield address


@pytest.fixture
def run(narrow, tmp_path, capsys):
    def with_lines(*lines, flags=()):
        (file := tmp_path / "prompts.txt").write_text("\n".join(lines))
        places = f"--from={file}", f"--out={tmp_path / 'out'}", f"--server={narrow}"
        status = cli.main(["generate", *places, *SMALL, *flags])
        return status, capsys.readouterr().err, sorted(p.name for p in (tmp_path / "out").iterdir())

    return with_lines


def test_each_line_is_drawn_once_however_often_it_is_run(run, narrow, tmp_path):
    status, told, files = run(*LINES)
    assert (status, told, len(files)) == (0, "3 drawn, 0 already there\n", 4)
    first = tmp_path / "out" / files[0]
    expected = Client(narrow).generate("a red circle", steps=1, width=32, height=32, seed=1)
    assert (first.name[:13], first.read_bytes()) == ("a-red-circle-", expected.files[0])
    first.unlink()
    status, told, more = run("../new", *LINES[::-1], LINES[0])
    assert (status, told, {*files} < {*more}, len(more)) == (
        0,
        "3 drawn, 2 already there\n",
        True,
        6,
    )


def test_a_bad_line_is_reported_with_its_number_and_the_rest_are_drawn(run, tmp_path):
    photo().save(tmp_path / "start.png")
    bad = '{"prompt": "a",}', '{"prompt": "a", "step": 2}', '{"prompt": "a", "width": 33}', "{}"
    good = json.dumps({"prompt": "b", "init_image": "start.png", "strength": 1})
    status, told, files = run("a", *bad, '--prompt "a" --steps 2', good)
    for part in (
        *("line 2: it is not valid JSON", "line 3: unknown field 'step'", "line 4: width is 33"),
        *(
            'line 5: it has no "prompt"',
            "line 6: it has flags",
            "2 drawn, 0 already there, 5 failed",
        ),
    ):
        assert part in told
    assert (status, len(files)) == (1, 2)


@pytest.mark.parametrize("flags", [(), ("--concurrency=12", "--retries=0")])
def test_more_lines_than_the_queue_holds_lose_none(run, flags):
    status, _, files = run(*["a"] * 24, flags=flags)
    assert (status, len(files)) == (0, 24)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_it_reads_the_same_however_it_was_saved(monkeypatch, encoding, ending):
    data = io.BytesIO("".join(f"{each} {ending}" for each in LINES).encode(encoding))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(data))
    found = [(each.place, each.fields()["prompt"]) for each in read_entries("-")]
    assert found == [("line 1", "a red circle"), ("line 3", "é"), ("line 4", "{red|blue}")]


def test_a_fence_or_a_comment_around_json_is_not_drawn(tmp_path):
    (file := tmp_path / "many.jsonl").write_text('```json\n// a note\n{"prompt": "a"}\n"b"\n```')
    note, *others = read_entries(str(file))
    assert [each.fields() for each in others] == [{"prompt": "a"}, {"prompt": "b"}]
    with pytest.raises(InvalidArgumentError, match="not valid JSON"):
        note.fields()


def test_a_file_that_is_one_json_list(tmp_path):
    (file := tmp_path / "all.json").write_text(json.dumps(["a", {"prompt": "b"}], indent=2))
    assert [each.fields() for each in read_entries(str(file))] == [{"prompt": "a"}, {"prompt": "b"}]


def test_with_a_deadline_no_call_is_lost_to_a_full_queue(narrow):
    async def all_at_once():
        async with AsyncClient(narrow, retries=1) as kiln:
            calls = (
                kiln.generate("a", steps=1, width=32, height=32, timeout=300) for _ in range(40)
            )
            return await asyncio.gather(*calls)

    assert max(each.attempts for each in asyncio.run(all_at_once())) > 2
