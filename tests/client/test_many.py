"""`warmkiln generate --from`, and many calls at once."""

import asyncio
import io
import json
import os
import subprocess
import sys

import pytest

from tests.support.servers import inference_server
from tests.support.zoo import photo
from warmkiln import AsyncClient, Client, cli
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
    def with_lines(*lines, flags=(), name="prompts.txt", encoding="utf-8"):
        (file := tmp_path / name).write_text("\n".join(lines), encoding)
        places = f"--from={file}", f"--out={tmp_path / 'out'}", f"--server={narrow}"
        status = cli.main(["generate", *places, *SMALL, *flags])
        return status, capsys.readouterr().err, sorted(p.name for p in tmp_path.glob("out/*"))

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


@pytest.mark.parametrize(
    ("name", "encoding", "between"), [("a.csv", "utf-8-sig", ","), ("a.txt", "utf-16", "\t")]
)
def test_a_tables_columns_are_fields(run, narrow, tmp_path, name, encoding, between):
    rows = ("prompt", "seed", "width"), ('"red, round"', "5", "64"), ("square", "", "")
    status, _, files = run(*map(between.join, rows), name=name, encoding=encoding)
    wanted = {"prompt": "red, round", "seed": 5, "width": 64}, {"prompt": "square"}
    usual = {"steps": 1, "width": 32, "height": 32, "seed": 1}
    expected = [Client(narrow).generate(**usual | each).files[0] for each in wanted]
    assert (status, [(tmp_path / "out" / each).read_bytes() for each in files]) == (0, expected)


def test_a_file_that_is_nearly_json_gets_one_message_and_nothing_is_drawn(run):
    status, told, files = run("[", '  {"prompt": "a"},', '  "b",', "]")
    assert (status, told.count("\n"), files) == (1, 1, [])
    assert "comma" in told


def test_a_prompt_must_be_text_and_a_number_may_be_written_in_any_way(run):
    steps = (f'{{"prompt": "a", "steps": {each}}}' for each in ("2.0", '"2"', "2"))
    status, told, files = run('{"prompt": null}', *steps)
    assert (status, len(files), 'line 1: it has no "prompt"' in told) == (1, 3, True)
    assert run(*['{"prompt": "a", "steps": 2}'] * 3)[1] == "0 drawn, 3 already there\n"


def test_a_batch_gets_its_missing_image_and_keeps_the_others(run, tmp_path):
    line = '{"prompt": "a", "batch_size": 2, "seed": null}'
    first, second = (tmp_path / "out" / each for each in run(line)[2])
    kept = first.read_bytes()
    second.unlink()
    assert run(line) == (0, "1 drawn, 0 already there\n", [first.name, second.name])
    assert first.read_bytes() == kept


@pytest.mark.parametrize(
    "variables",
    [{"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}, {"PYTHONIOENCODING": "ascii"}],
)
def test_a_prompt_is_drawn_where_its_letters_cannot_be_written(narrow, tmp_path, variables):
    words = "-m", "warmkiln", "generate", "--from=-", f"--out={tmp_path}", f"--server={narrow}"
    command = [sys.executable, *words, *SMALL]
    subprocess.run(command, input="café 猫".encode(), env=os.environ | variables, check=True)
    assert len([*tmp_path.glob("caf*.png")]) == 1


def test_with_a_deadline_no_call_is_lost_to_a_full_queue(narrow):
    async def all_at_once():
        async with AsyncClient(narrow, retries=1) as kiln:
            calls = (
                kiln.generate("a", steps=1, width=32, height=32, timeout=300) for _ in range(40)
            )
            return await asyncio.gather(*calls)

    assert max(each.attempts for each in asyncio.run(all_at_once())) > 2
