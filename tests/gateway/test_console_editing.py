"""Each job of the console in headless Chromium. Its picture must be the Python client's."""

import base64
import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support import upscalers
from tests.support.browser import press, saved
from tests.support.servers import free_address, inference_server
from tests.support.zoo import photo
from warmkiln import Client

UPSCALER = "realesr-general-x4v3"
USUAL = {"prompt": "a red circle", "steps": 4, "seed": 3}
SIZE = {"width": 64, "height": 64}


@pytest.fixture(scope="module")
def kiln(transformer_zoo, tmp_path_factory):
    home, http = tmp_path_factory.mktemp("editing"), free_address()
    settings = transformer_zoo.settings("flux", "klein", "krea2", nets=["flux-edges", "flux-union"])
    small = {"defaults": {"width": 64, "height": 64}}
    settings["models"] = {
        name: {"source": each} | small for name, each in settings["models"].items()
    }
    settings |= {"upscalers": upscalers.written(home / "files", UPSCALER), "http": http}
    with inference_server(home, backend="eager", **settings) as address, Client(address) as client:
        client.url = f"http://{http}/"
        yield client


@pytest.fixture
def console(page, kiln):
    page.goto(kiln.url)
    expect(page.get_by_label("Add a LoRA")).to_be_visible()
    fill(page, Steps="4", Seed="3")
    return page


def fill(page, **texts):
    for label, text in texts.items():
        page.get_by_label(label.replace("_", " "), exact=True).fill(text)


def choose(page, name, value):
    page.locator(f'[name="{name}"]').select_option(value)


def upload(page, label, *pictures):
    files = [{"name": f"<{at}>.png", "mimeType": "image/png"} for at in range(len(pictures))]
    for file, picture in zip(files, pictures, strict=True):
        picture.save(buffer := io.BytesIO(), "png")
        file["buffer"] = buffer.getvalue()
    page.get_by_label(label, exact=True).set_input_files(files)


def made(page, button="Generate"):
    """Gives the result's file, and notes the request."""
    with page.expect_request("**/console/*Stream") as sent:
        button(page) if callable(button) else press(page, button)
    page.sent = sent.value.post_data_json["request"]
    expect(page.locator("#generate")).to_be_enabled()
    expect(page.locator("#field-error, #status.error")).to_have_count(0)
    return saved(page)


def drawn(kiln, model="flux", **options):
    return kiln.generate(**USUAL | options, model=model).files[0]


def paint(page):
    """A stroke along the middle of the picture's left half."""
    (canvas := page.locator("#mask")).evaluate("it => it.scrollIntoView({block: 'center'})")
    box = canvas.bounding_box()
    page.mouse.move(box["x"] + 0.1 * box["width"], middle := box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.4 * box["width"], middle, steps=3)
    page.mouse.up()


def test_it_shows_only_what_the_model_takes(console):
    def shown(model):
        choose(console, "model", model)
        names = "negativePrompt", "guidanceScale", "initImage", "referenceImages", "hires.scale"
        every = *names, "controls[0].name"
        return [name for name in every if console.locator(f'[name="{name}"]').is_visible()]

    assert shown("flux") == ["guidanceScale", "initImage", "hires.scale", "controls[0].name"]
    assert shown("klein") == ["initImage", "referenceImages", "hires.scale"]
    assert shown("krea2") == ["negativePrompt", "guidanceScale"]


def test_what_is_hidden_is_not_sent(console, kiln):
    upload(console, "Start from a picture", photo())
    choose(console, "controls[0].name", "flux-edges")
    fill(console, Hires_scale="2")
    choose(console, "model", "krea2")
    assert made(console) == drawn(kiln, "krea2")


def test_it_starts_from_a_result(console, kiln):
    first = made(console)
    press(console, "Start from it")
    fill(console, Strength="0.5")
    assert made(console) == drawn(kiln, init_image=first, strength=0.5) != first
    press(console, "Remove a result")
    assert made(console) == first


def test_a_painted_mask_is_where_an_upload_is_redrawn(console, kiln):
    upload(console, "Start from a picture", picture := photo((96, 64)))
    paint(console)
    file, mask = made(console), base64.b64decode(console.sent["maskImage"])
    assert file == drawn(kiln, init_image=picture, mask_image=mask)
    rows, columns = (np.array(Image.open(io.BytesIO(file))) != np.array(picture)).any(2).nonzero()
    assert [columns.min(), columns.max()] == pytest.approx([0.05 * 96, 0.45 * 96], abs=2)
    assert [rows.min(), rows.max()] == pytest.approx([27, 36], abs=2)
    press(console, "Clear mask")
    assert made(console) == drawn(kiln, init_image=picture)


def test_a_photo_that_is_too_large_gives_its_proportions(console):
    upload(console, "Start from a picture", Image.new("RGB", (6000, 1500)))
    expect(console.get_by_label("Width")).to_have_value("128")
    assert Image.open(io.BytesIO(made(console))).size == (128, 32)


def test_it_edits_from_references_and_from_a_result(console, kiln):
    choose(console, "model", "klein")
    first = made(console)
    upload(console, "References", photo(), photo(turn=90))
    press(console, "Use as reference")
    press(console, "Remove <0>.png")
    assert made(console) == drawn(kiln, "klein", reference_images=[photo(turn=90), first]) != first


def test_loras_and_a_sampler(console, kiln):
    for name in ("klein", "flux"):
        console.get_by_label("Add a LoRA").select_option(name)
    console.locator('[name="loras[1].scale"]').fill("1.5")
    press(console, "Generate")
    expect(console.locator("#field-error")).to_contain_text("klein")
    press(console, "Remove klein")
    choose(console, "scheduler", "heun")
    loras = [{"name": "flux", "scale": 1.5}]
    assert made(console) == drawn(kiln, loras=loras, scheduler="heun") != drawn(kiln, loras=loras)


def test_a_control_with_its_mode_and_span(console, kiln):
    choose(console, "controls[0].name", "flux-union")
    press(console, "Generate")
    expect(console.locator("#field-error")).to_have_text("Choose a picture for the control.")
    upload(console, "Control picture", photo())
    press(console, "Generate")
    expect(console.get_by_label("Kind of picture")).to_have_attribute("aria-invalid", "true")
    choose(console, "controls[0].mode", "pose")
    fill(console, Control_scale="0.6", Until="0.5")
    control = {"name": "flux-union", "image": photo(), "mode": "pose", "scale": 0.6, "end": 0.5}
    assert made(console) == drawn(kiln, controls=[control])


def test_it_upscales_a_result_a_file_and_with_a_request(console, kiln):
    first = made(console)
    assert [made(console, "Upscale it")] == kiln.upscale(first, UPSCALER).files
    expect(console.locator("#timings")).to_contain_text("Upscale")
    choose(console, "upscale.name", UPSCALER)
    fill(console, Upscale_by="2")
    assert made(console) == drawn(kiln, upscale={"name": UPSCALER, "scale": 2})
    file = made(console, lambda page: upload(page, "Only upscale a file", photo()))
    assert [file] == kiln.upscale(photo(), UPSCALER, scale=2).files


@pytest.mark.slow
def test_a_results_settings_are_reused_whole(console):
    fill(console, Seed="", Guidance="2", Hires_scale="1.5")
    upload(console, "Start from a picture", photo())
    paint(console)
    console.get_by_label("Add a LoRA").select_option("flux")
    choose(console, "controls[0].name", "flux-union")
    choose(console, "controls[0].mode", "depth")
    choose(console, "hires.upscaler", UPSCALER)
    upload(console, "Control picture", photo(turn=90))
    first, sent = made(console), console.sent
    for name in ("Remove flux", "Clear mask"):
        press(console, name)
    upload(console, "Start from a picture", photo(turn=180))
    choose(console, "model", "klein")
    fill(console, Steps="2", Hires_scale="")
    press(console, "Reuse settings")
    expect(console.locator("[name=prompt]")).to_be_focused()
    assert made(console) == first
    assert console.sent == sent | {"seed": console.sent["seed"]}
    assert sent.keys() >= {"initImage", "maskImage", "loras", "controls", "hires"}


@pytest.mark.slow
def test_the_largest_result_reaches_the_page(console):
    console.set_default_timeout(300_000)
    upload(console, "Only upscale a file", photo((2048, 2048)))
    expect(console.locator("#status")).to_contain_text("8192×8192", timeout=300_000)
    assert Image.open(io.BytesIO(saved(console))).size == (8192, 8192)
