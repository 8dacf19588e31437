"""What `generate --from` makes of files as people and their tools write them."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmkiln import InvalidArgumentError
from warmkiln.cli.request_files import read_entries

TWO = [{"prompt": "a cat, red", "seed": 3}, {"prompt": "é", "guidance_scale": 7.5}]
FIRST, SECOND = map(json.dumps, TWO)
TABLE = 'prompt,seed,guidance_scale\n"a cat, red",3,\né,,7.5\n'
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\x1b\r\ufffd\ufeff")).map(
    str.strip
)
REQUESTS = st.lists(
    st.fixed_dictionaries({"prompt": TEXTS.filter(bool), "seed": st.integers(0, 2**64 - 1)}),
    min_size=1,
    max_size=3,
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def entries_of(text, name="a.txt"):
        (file := folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_entries(str(file))

    entries_of.folder = folder = tmp_path_factory.mktemp("requests")
    return entries_of


def fields_of(entries):
    return [each.fields() for each in entries]


@pytest.mark.parametrize("name", ["a.txt", "a.JSON"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(TWO),
        json.dumps(TWO, indent=2),
        "\n".join(json.dumps(each, indent=2) for each in TWO),
        f"{FIRST}{SECOND}",
        f"[{FIRST}]\n[{SECOND}]",
        f"```json\n{FIRST}\n\n{SECOND}\n```",
        f"\ufeff{FIRST}\r\n\ufeff{SECOND}\r\n",
        f"\x1b[1;39m{FIRST}\x1b[0m\n{SECOND}",
    ],
    ids=range(8),
)
def test_json_is_read_in_any_layout(read, text, name):
    assert fields_of(read(text, name)) == TWO


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"[\n{FIRST},\n{SECOND},\n]", "comma before"),
        ('["a", "b",]', "comma before"),
        ('{\n"prompt": "a",\n}', "comma before"),
        (f"{FIRST},\n{SECOND},", "line 1.*comma outside a list"),
        (f"[\n{FIRST}\n{SECOND}\n]", "line 3.*comma is missing"),
        (f"// mine\n{FIRST}", "line 1.*comment"),
        (f"[\n{FIRST}, # mine\n{SECOND}]", "line 2.*comment"),
        (f"{FIRST}\n{SECOND[:-1]}", "line 2.*ends before"),
        ("['a', 'b']", "straight double quotes"),
        ("{“prompt”: “a”}", "straight double quotes"),
        ('{prompt: "a",\nseed: 1}', "straight double quotes"),
        ('{"prompt": "a",\n"png_text": True}', "line 2.*true, false and null"),
        (f"Here you are:\n```json\n[\n{FIRST}\n]\n```", "line 1.*not JSON"),
        ('{"prompt": "a", "prompt": "b"}', "'prompt' twice"),
        ("[" * 100_000, "too deep"),
    ],
    ids=range(15),
)
def test_what_is_nearly_json_is_refused_whole(read, text, name, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        read(text, name)


@pytest.mark.parametrize("name", ["a.txt", "a.CSV"])
@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.encode("utf-16"),
        f"```csv\n{TABLE}```",
        'Prompt , Seed , Guidance scale\n"a cat, red", 3.0\n\né , , 7.5\n,,\n',
        "sep=;\nguidance-scale;seed;prompt;\n;3;a cat, red;\n7,5;;é;\n",
        "prompt\tseed\tguidance_scale\r\na cat, red\t3\t\r\né\t\t75e-1\r\n",
    ],
    ids=range(6),
)
def test_a_table_is_read_as_any_spreadsheet_saves_it(read, text, name):
    assert fields_of(read(text, name)) == TWO


def test_a_table_of_one_column_keeps_its_commas(read):
    found = fields_of(read('Prompt\na, b\n"c, ""d"""', "a.csv"))
    assert found == [{"prompt": "a, b"}, {"prompt": 'c, "d"'}]


def test_cells_hold_switches_files_and_json(read):
    header = "prompt\tpng_text\thires\tloras\tinit_image\trefiner"
    first, second = fields_of(
        read(f'{header}\n7\tTRUE\t1.5\t[{{"name": "a", "scale": "2"}}]\tb.png\nb\tno\tfalse\tink')
    )
    assert first == {
        **{"prompt": "7", "png_text": True, "hires": 1.5},
        **{"loras": [{"name": "a", "scale": 2}], "init_image": read.folder / "b.png"},
    }
    assert second == {"prompt": "b", "png_text": False, "hires": False, "loras": "ink"}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "a cat,3\na dog,4", "name the columns"),
        ("a.txt", "a cat\t3\na dog\t4", "name the columns"),
        ("a.txt", "text,seed,width\na cat,3,64", "unknown column 'text'"),
        ("a.txt", "id,prompt\n1,a cat", "unknown column 'id'"),
        ("a.csv", "seed,width\n3,64", "no column 'prompt'"),
        ("a.csv", "prompt,sead\na,3", "did you mean 'seed'"),
        ("a.csv", "prompt,seed,Seed\na,3,4", "'seed' twice"),
        ("a.txt", f"My prompts\n\n{TABLE}", "line 3 names the columns"),
        ("a.csv", 'prompt,seed\n"a,3\nb,4', "line 2.*quote"),
        ("a.csv", "prompt,seed\n", "no prompts"),
        ("a.xlsx", b"PK\x03\x04\x14\0\0\0\xff\nsheet1.xml\n", "not plain text"),
        ("a.txt", "{\\rtf1\\ansi\n\\f0 a cat}", "not plain text"),
        ("a.txt", "a cat\nNegative prompt: dog\nSteps: 2, Sampler: Euler", "--parameters"),
    ],
    ids=range(13),
)
def test_a_file_that_could_be_misread_is_refused_whole(read, name, text, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        read(text, name)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "prompt,seed\na cat, red,3", "3 cells.*in quotes"),
        ("a.csv", "prompt,,seed\na,b,3", "column 2 has no name"),
        ("a.csv", "prompt,seed\na,1.23457E+11", "seed is .* a whole number"),
        ("a.csv", "prompt;seed\na;1.000", "seed is .* a whole number"),
        ("a.csv", "prompt;strength\na;1,234", "strength is .* a number"),
        ("a.csv", "prompt,strength\na,#N/A", "strength is .* a number"),
        ("a.csv", "prompt,png_text\na,maybe", "true or false"),
        ("a.csv", "prompt,loras\na,[{", "loras is not valid JSON"),
        ("a.csv", "prompt,seed\ncafé,1".encode("cp1252"), "not UTF-8"),
        ("a.json", '{"prompt": 5}', "prompt is 5, and must be text"),
        ("a.json", '{"prompt": "a", "steps": 4.5}', "steps is 4.5, and must be a whole number"),
        ("a.json", '{"prompt": "a", "steps": true}', "a whole number"),
        ("a.json", '{"prompt": "a", "seed": 1e19}', "a whole number"),
        ("a.json", '{"prompt": "a", "hires": {"steps": "x"}}', "hires.steps is"),
        ("a.json", "[null]", "must be a prompt"),
        ("a.csv", "prompt,seed\nTotal,1235", "row of totals"),
        ("a.txt", "a red circle\0", "NUL"),
    ],
    ids=range(17),
)
def test_a_bad_value_is_named(read, name, text, cause):
    (entry,) = read(text, name)
    with pytest.raises(InvalidArgumentError, match=cause):
        entry.fields()


def test_prompts_that_resemble_json_or_a_header_are_prompts(read):
    lines = [
        *("a writing, prompt, ink", "model, strength, gym", "[red] cat", "{{best}}, {a|b}"),
        *('["Hello" on a sign], night', '"Hi": a poster', "#1 dad", "a\tcat", "3"),
    ]
    assert [each["prompt"] for each in fields_of(read("\n".join(lines)))] == lines


@settings(max_examples=40)
@given(REQUESTS, st.sampled_from([",", ";", "\t"]))
def test_what_the_csv_module_writes_comes_back(read, requests, between):
    writer = csv.DictWriter(file := io.StringIO(), ["seed", "prompt"], delimiter=between)
    writer.writeheader()
    writer.writerows(requests)
    assert fields_of(read(file.getvalue())) == requests


@settings(max_examples=40)
@given(REQUESTS, st.sampled_from([None, 2]))
def test_what_the_json_module_writes_comes_back(read, requests, indent):
    text = "\n".join(json.dumps(each, indent=indent, ensure_ascii=False) for each in requests)
    assert fields_of(read(text)) == requests
