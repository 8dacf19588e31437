import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmkiln import InvalidArgumentError
from warmkiln.cli.arguments import Parser
from warmkiln_service.config.settings import add_flags, read_settings

CONFIG = """version = 1
max_steps = 10
max_batch_size = 2
max_side = 512
data_dir = "state"

[models.zebra]
source = "./zebra"

[models."sd-1.5"]
source = "owner/name"
"""


def read(*flags, **environment):
    parser = Parser("serve", "")
    add_flags(parser)
    return read_settings(parser.parse_args(flags), environment)


@pytest.fixture
def config(tmp_path):
    return tmp_path / "warmkiln.toml"


def test_defaults_are_private_and_above_what_people_ask_for():
    settings = read()
    assert (settings.listen, settings.models) == ("127.0.0.1:50051", {"demo": "demo"})
    assert settings.max_steps >= 150
    assert settings.max_pixels >= 2048 * 2048
    assert settings.max_batch_size >= 8
    assert settings.max_queued_requests >= 64


def test_flags_override_variables_which_override_the_file(config):
    config.write_text(CONFIG)
    variables = {"WARMKILN_MAX_STEPS": "20", "WARMKILN_MAX_BATCH_SIZE": "3"}
    kubernetes = {"WARMKILN_PORT": "tcp://10.0.0.1:50051"}
    settings = read("--max-steps=30", WARMKILN_CONFIG=str(config), **variables, **kubernetes)
    assert (settings.max_steps, settings.max_batch_size, settings.max_side) == (30, 3, 512)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(config, encoding, newline):
    config.write_text(CONFIG, encoding, newline=newline)
    settings = read(f"--config={config}")
    assert list(settings.models.items()) == [
        ("zebra", f"{config.parent}/./zebra"),
        ("sd-1.5", "owner/name"),
    ]
    assert settings.data_dir == config.parent / "state"


def test_no_break_spaces_count_as_spaces_except_in_a_string(config):
    config.write_text(CONFIG)
    expected = read(f"--config={config}")
    config.write_text(CONFIG.replace(" ", "\xa0").replace("\n", "\u200b\n\xa0"))
    assert read(f"--config={config}") == expected
    config.write_text('replica\xa0=\xa0"a\xa0b"')
    assert read(f"--config={config}").replica == "a\xa0b"


def test_lists_and_tables_read_the_same_from_a_file_a_flag_and_a_variable(config):
    config.write_text(
        'disable_rewrites = ["linear", "winograd"]\nquantize.denoiser = "int8_weights"'
    )
    flags = read("--disable-rewrites=linear, winograd,", "--quantize=denoiser=int8_weights")
    variables = read(
        WARMKILN_DISABLE_REWRITES="linear,winograd", WARMKILN_QUANTIZE="denoiser = int8_weights"
    )
    assert read(f"--config={config}") == flags == variables != read()


def test_the_warm_up_list_reads_the_same_from_a_file_and_a_flag(config):
    config.write_text(
        '[[warmup]]\nmodel = "a"\nsizes = ["64x96"]\nbatch_sizes = [1, 4]\n'
        '[[warmup]]\nsizes = "512×512"'
    )
    first, second = read(f"--config={config}").warmup
    assert (first, second) == read("--warmup=a:64x96@1+4, 512x512").warmup
    shapes = first.request().shapes
    assert [(s.width, s.height, s.batch_size) for s in shapes] == [(64, 96, 1), (64, 96, 4)]


def test_a_warm_up_requests_images_are_beside_the_file(config):
    config.with_name("lines.png").write_bytes(b"lines")
    config.write_text('[[warmup]]\nrequests = [{controls = [{name = "c", image = "lines.png"}]}]')
    (example,) = read(f"--config={config}").warmup[0].request().requests
    assert example.controls[0].image == b"lines"


def test_models_come_from_flags_or_a_variable():
    assert read("--model=a=/x=y", "--model=demo").models == {"a": "/x=y", "demo": "demo"}
    assert read(WARMKILN_MODELS="a=demo, b=o/n,").models == {"a": "demo", "b": "o/n"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_step = 3", "unknown key 'max_step'; did you mean 'max_steps'"),
        ("max_steps = 0", "max_steps in .*greater than or equal to 1"),
        ("max_steps = true", "give a number"),
        ("version = 2", "upgrade warmkiln"),
        ("listen = 50051", "listen in .*string"),
        ("listen = 'localhost'", "is not HOST:PORT"),
        ("precision = 'int3'", "'auto', 'fp32', 'bf16' or 'fp16'"),
        ("[quantize]\ndenoiser = 'int4'", "'int4_weights' or 'fp8'"),
        ("[models.a]\nsorce = 'demo'", "did you mean 'source'"),
        ("[models.sd1.5]\nsource = 'demo'", r'needs quotes: \[models."sd1.5"\]'),
        ("[[models]]\nsource = 'demo'", r"\[models.NAME\]"),
        ("[models]", "1 to 64 models"),
        ("[[warmup]]\nsize = '64x64'", "entry 0: unknown key 'size'; did you mean 'sizes'"),
        ("[[warmup]]\nsizes = [512]", "entry 0, sizes: '512' is not WIDTHxHEIGHT"),
        ("[[warmup]]\nrequests = [{hirez = 2}]", "did you mean 'hires'"),
        ("otlp_endpoint = 'collector:4317'", "http://HOST:PORT"),
        ("replica = \u201ca\u201d", r"line 1, column 11.*replace '.u201c'"),
        ("max_steps 3", "not valid TOML.*line 1"),
    ],
)
def test_a_bad_file_names_the_key_and_the_fix(config, text, message):
    config.write_text(text)
    with pytest.raises(InvalidArgumentError, match=message):
        read(f"--config={config}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model=/models/x"], "write NAME=SOURCE"),
        (["--model=a\nb=demo"], "printable characters"),
        (["--model=a="], "a needs a source"),
        (["--model=a=x", "--model=a=y"], "two models are named 'a'"),
        (["--listen=127.0.0.1:70000"], "--listen: .* is not HOST:PORT"),
        (["--max-steps=many"], "--max-steps: it should be a valid integer"),
        (["--quantize=int8_dynamic"], "COMPONENT=METHOD"),
        (["--threads=5000"], "--threads: .* 1024"),
        (["--data-dir="], "--data-dir: give a path"),
        (["--config=/no/such.toml"], "cannot read /no/such.toml"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read(*flags)


@given(
    name=st.sampled_from(
        ["MODELS", "LISTEN", "MAX_STEPS", "CACHE", "QUANTIZE", "COMPONENTS", "WARMUP"]
    ),
    value=st.text(),
)
def test_any_variable_is_taken_or_refused_on_one_line(name, value):
    try:
        assert read(**{f"WARMKILN_{name}": value}).models
    except InvalidArgumentError as error:
        assert str(error).startswith(f"WARMKILN_{name}: ")
        assert "\n" not in str(error)
