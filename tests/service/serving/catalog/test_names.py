"""A name means exactly one checkpoint, LoRA or embedding, or is refused with the candidates."""

import errno
import os
import re
import shutil
import time
from contextlib import closing

import gguf
import pytest
from safetensors.torch import load_file, save_file

from tests.support import checkpoints, loras
from tests.support.named_files import KINDS, Shop
from tests.support.single_files import configs_alone, original_checkpoint
from warmkiln import FailedPreconditionError, NotFoundError

ENDING = {"model": "", "lora": ".safetensors", "embedding": ".safetensors"}


@pytest.fixture(scope="module")
def shop(stock, tmp_path_factory):
    """Each test has names of its own in it."""
    with closing(Shop(stock, tmp_path_factory.mktemp("shop"), max_open_checkpoints=3)) as made:
        yield made.start()


@pytest.fixture
def own_shop(stock, tmp_path):
    with closing(Shop(stock, tmp_path)) as made:
        yield made


def test_an_embedding_is_never_taken_for_a_longer_name(shop):
    hands = shop.add("embedding", "hands.safetensors")
    shop.kiln.reload()
    second = shop.add("embedding", "hands-v2.safetensors")
    assert shop.hash_of("embedding", "hands-v2") == second
    third = shop.add("embedding", "hands v3.pt")
    assert shop.draw("a Hands V3.").embedding_hashes == {"hands v3": third}
    for name in ("hands-nosuch", "hands.v2", "hands/left", "hands(v2)", "hands+x", "hands.pt"):
        with pytest.raises(NotFoundError, match="unknown embedding"):
            shop.hash_of("embedding", name)
    for text in ("hands-nosuch", "bad-hands", "theirs/hands", "hands.v2"):
        result = shop.draw(f"a {text}")
        assert not result.embedding_hashes
        assert ["only inside a longer name" in each for each in result.warnings] == [True]
    for text in ("embedding:hands.", "(embedding:hands:1.2)", "hands - red", "red,hands;blue"):
        assert shop.draw(text, prompt_syntax="literal").embedding_hashes == {"hands": hands}


def test_a_checkpoints_ending_chooses_between_two_files(shop):
    folder, tensors = shop.folders["model"], original_checkpoint(shop.stock.base, 2)
    configs_alone(shop.stock.base, folder / "mix")
    save_file(tensors, folder / "mix.safetensors")
    first = shop.hash_of("model", "mix")
    writer = gguf.GGUFWriter(folder / "mix.gguf", "sd1")
    for name, each in tensors.items():
        writer.add_tensor(name, (each * 0.9).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    second = checkpoints.load(folder / "mix.gguf", shop.data).hash
    assert shop.hash_of("model", "mix.gguf") == second != first
    assert shop.hash_of("model", "mix.safetensors [6ce0161689]") == first
    with pytest.raises(NotFoundError, match=r"several models .* mix\.gguf or mix\.safetensors"):
        shop.hash_of("model", "mix")
    with pytest.raises(NotFoundError, match="unknown model"):
        shop.hash_of("model", "mix.ckpt")
    shop.remove("model", "mix.safetensors")  # and it stays open, under the name `mix`
    assert [shop.hash_of("model", f"mix.{e}") for e in ("gguf", "safetensors")] == [second, first]
    shop.kiln.reload()
    assert shop.hash_of("model", "mix") == second


@pytest.mark.parametrize("kind", ["lora", "embedding"])
def test_an_add_ons_ending_chooses_between_two_files(shop, kind):
    names = "twin.safetensors", "twin.pt"
    expected = [shop.add(kind, each) for each in names]
    assert [shop.hash_of(kind, each) for each in names] == expected
    with pytest.raises(NotFoundError, match=r"several .* twin\.pt or twin\.safetensors"):
        shop.hash_of(kind, "twin")


def test_a_bare_name_never_moves_to_another_folders_file(own_shop):
    shop = own_shop.start()

    def assert_refused(message):
        for kind in KINDS:
            with pytest.raises(NotFoundError, match=message):
                shop.hash_of(kind, "logo")

    ours = [shop.add(kind, f"a/logo{ENDING[kind]}") for kind in KINDS]
    assert [shop.hash_of(kind, "logo") for kind in KINDS] == ours
    theirs = [shop.add(kind, f"b/logo{ENDING[kind]}") for kind in KINDS]
    assert_refused("several .* use a/logo or b/logo")
    shop.kiln.reload()
    assert_refused("several .* use a/logo or b/logo")
    assert [shop.hash_of(kind, "a/logo") for kind in KINDS] == ours
    for kind in KINDS:
        shop.remove(kind, "a")
    assert [shop.hash_of(kind, "logo") for kind in KINDS] == ours
    for renew in (shop.kiln.reload, shop.start):
        renew()
        assert_refused("has meant a/logo.* use b/logo")
    assert [shop.hash_of(kind, "b/logo") for kind in KINDS] == theirs
    assert shop.kiln.catalogue().loras == ["b/logo"]
    for record in (shop.data / "names").glob("*.json"):
        record.unlink()
    assert [shop.hash_of(kind, "logo") for kind in KINDS] == theirs


def test_a_file_at_the_top_takes_no_name_that_is_in_use(shop):
    inner = shop.add("lora", "a/crest.safetensors")
    assert shop.hash_of("lora", "crest") == shop.hash_of("lora", "crest.safetensors") == inner
    top = shop.add("lora", "crest.safetensors")
    with pytest.raises(NotFoundError, match=r"use a/crest or \./crest\.safetensors"):
        shop.hash_of("lora", "crest")
    assert shop.hash_of("lora", "./crest.safetensors") == top


def test_a_name_that_was_first_served_from_a_copy_stays_in_its_folder(shop):
    first = shop.add("lora", "early/gone.safetensors")
    assert shop.hash_of("lora", "early/gone") == first
    shop.remove("lora", "early/gone.safetensors")
    assert shop.hash_of("lora", "gone") == first
    shop.kiln.reload()
    shop.add("lora", "late/gone.safetensors")
    with pytest.raises(NotFoundError, match="has meant early/gone"):
        shop.hash_of("lora", "gone")


def test_a_name_follows_its_file_when_that_is_moved(shop):
    digest, folder = shop.add("lora", "wash.safetensors"), shop.folders["lora"]
    assert shop.hash_of("lora", "wash") == digest
    (folder / "sorted").mkdir()
    (folder / "wash.safetensors").rename(folder / "sorted/wash.safetensors")
    shop.kiln.reload()
    assert shop.hash_of("lora", "wash") == digest


@pytest.mark.parametrize("kind", KINDS)
def test_a_link_adds_names_and_takes_none(shop, kind):
    digest, folder = shop.add(kind, f"styles/ink{ENDING[kind]}"), shop.folders[kind]
    (folder / "favourites").symlink_to("styles")
    (folder / "styles/back").symlink_to(folder)
    (folder / f"styles/best{ENDING[kind]}").symlink_to(f"ink{ENDING[kind]}")
    names = "styles/ink", "favourites/ink", "ink", "best"
    assert {shop.hash_of(kind, each) for each in names} == {digest}


def test_a_bad_embedding_does_not_refuse_an_ordinary_word(shop):
    read = shop.add("embedding", "portrait.pt")
    for inner in ("sketch.pt", "a/study.pt", "b/study.pt"):
        shop.add("embedding", inner)
    (shop.folders["embedding"] / "blank.pt").touch()
    shop.kiln.reload()
    assert shop.draw("a portrait").embedding_hashes == {"portrait": read}
    for inner in ("portrait.pt", "sketch.pt"):
        shop.remove("embedding", inner)
    assert shop.draw("a portrait").embedding_hashes == {"portrait": read}
    causes = {"sketch": "has gone|unknown", "study": "a/study or b/study", "blank": "is empty"}
    for word, cause in causes.items():
        result = shop.draw(f"a {word}, a {word}")
        (warning,) = result.warnings
        assert re.search(f"({cause}).*as plain text", warning)
        assert not result.embedding_hashes
        with pytest.raises((NotFoundError, FailedPreconditionError), match=cause):
            shop.hash_of("embedding", word)


def test_nor_does_it_on_a_model_that_takes_no_embeddings(own_shop, zoo):
    own_shop.settings["models"] = {"flux": str(zoo.home / "flux")}
    (own_shop.folders["embedding"] / "portrait.pt").touch()
    (warning,) = own_shop.start().draw("a portrait").warnings
    assert warning.endswith("so prompt has its name as plain text")


def test_a_loras_own_embedding_has_the_files_name_however_that_is_spelt(shop):
    shop.add("lora", "a/toy.safetensors")
    shop.add("embedding", "source.safetensors")
    path, vectors = shop.folders["lora"] / "a/toy.safetensors", "source.safetensors"
    held = load_file(path) | load_file(shop.folders["embedding"] / vectors)
    loras.save({name: each.clone() for name, each in held.items()}, path)
    result = shop.draw("a toy", loras=["a\\toy.safetensors", "toy"])
    assert list(result.embedding_hashes) == ["toy"]
    assert ["named twice" in each for each in result.warnings] == [True]


def test_a_name_that_the_operator_gave_takes_no_files_full_name(shop):
    digest = shop.add("model", "theirs/base")
    assert shop.hash_of("model", "theirs/base") == digest != shop.hash_of("model", "base")
    digest = shop.add("model", "base")
    assert shop.hash_of("model", "base/") == digest != shop.hash_of("model", "base")


def test_a_second_file_stops_neither_the_default_model_nor_a_reload_nor_a_start(own_shop):
    shop, example = own_shop, {"prompt": "<lora:logo>", "width": 32, "height": 32}
    shop.settings |= {"models": {}, "warmup": [{"requests": [example]}]}
    default = shop.add("model", "mix")
    shop.add("lora", "a/logo.pt")
    shop.start()
    shop.add("lora", "b/logo.pt")
    (shop.folders["model"] / "other.gguf").touch()
    events = []
    shop.kiln.reload(on_event=events.append)
    assert any("use a/logo or b/logo" in each.warning for each in events)
    shop.start()
    (shop.folders["model"] / "mix.gguf").touch()
    assert shop.draw().model_hash == default
    with pytest.raises(NotFoundError, match=r"mix\.gguf or mix/"):
        shop.hash_of("model", "mix")


def test_a_full_disk_loses_no_request_and_no_name(shop, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("warmkiln_service.models.sources.name_records.write_atomically", full)
    digest = shop.add("embedding", "a/seal.pt")
    assert shop.hash_of("embedding", "seal") == digest
    shop.add("embedding", "seal.pt")
    with pytest.raises(NotFoundError, match="has meant a/seal"):
        shop.hash_of("embedding", "seal")


def test_no_request_scans_a_folder_that_has_not_changed(shop, monkeypatch):
    for kind in KINDS:
        shop.add(kind, f"often/used{ENDING[kind]}")
    request = {"prompt": "used " * 70, "loras": ["used"], "model": "used"}
    shop.kiln.reload()
    shop.draw(**request)
    for kind in KINDS:
        shutil.rmtree(shop.folders[kind] / "often")
    time.sleep(0.05)  # a folder that changed within one tick of the clock is read again
    shop.draw(**request)
    scanned, looked, scandir, stat = [], [], os.scandir, os.stat
    monkeypatch.setattr(os, "scandir", lambda path: scanned.append(str(path)) or scandir(path))
    monkeypatch.setattr(os, "stat", lambda p, **k: looked.append(str(p)) or stat(p, **k))
    result = shop.draw(**request)
    monkeypatch.undo()
    assert (len(result.lora_hashes), len(result.embedding_hashes)) == (1, 1)
    assert not [each for each in scanned if each.startswith(str(shop.data.parent))]
    assert sum(each.endswith("embedding/often/used.safetensors") for each in looked) < 10
