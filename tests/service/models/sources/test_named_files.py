"""The rule for names, on folders alone."""

import itertools
import json
import os
import shutil
import unicodedata

import pytest

from warmkiln import FailedPreconditionError, NotFoundError
from warmkiln_service.models.sources import folder_scan, listing
from warmkiln_service.models.sources.name_records import NameRecords
from warmkiln_service.models.sources.named_files import Kind, NamedFiles, walk
from warmkiln_service.models.sources.spellings import Shelf, by_ending
from warmkiln_service.serving.catalog.checkpoints import Checkpoints


def fill(root, *paths):
    for each in paths:
        (root / each).parent.mkdir(parents=True, exist_ok=True)
        (root / each).write_text(each)
    return root


def named(root, in_any_case=False):
    shelves = [Shelf(root / "files", by_ending((".pt", ".safetensors")))]
    return NamedFiles(Kind("thing", "thing_dir", in_any_case), shelves, NameRecords(root))


def sources(root, *names):
    entries = (Checkpoints(root).find(each)[1] for each in names)
    return [os.path.relpath(getattr(each, "source", each), root) for each in entries]


def test_a_trees_transformers_take_no_name_from_its_checkpoints(tmp_path):
    whole = "checkpoints/z/flux.ckpt", "checkpoints/unet/x.gguf"
    fill(tmp_path, *whole, "diffusion_models/flux.gguf", "unet/x.gguf", "unet/a.gguf")
    assert sources(tmp_path, "flux", "unet/x.gguf") == list(whole)
    listed = Checkpoints(tmp_path).names()
    assert listed == ["./unet/x.gguf", "a", "diffusion_models/flux", "unet/x", "z/flux"]
    assert len(set(sources(tmp_path, *listed))) == 5
    assert Checkpoints(tmp_path).default() == "unet/x"


def test_a_tree_with_no_folder_of_checkpoints_has_the_names_of_a_plain_folder(tmp_path):
    fill(tmp_path, "sd.ckpt", "diffusion_models/flux.gguf", "loras/a.safetensors")
    default = Checkpoints(tmp_path).default()
    names = default, "flux", "diffusion_models/flux"
    assert sources(tmp_path, *names) == ["diffusion_models/flux.gguf"] * 3
    assert Checkpoints(tmp_path).names() == ["flux", "sd"]


def test_a_link_to_a_trees_folder_takes_no_name_from_it(tmp_path):
    fill(tmp_path, "unet/flux.gguf")
    (tmp_path / "diffusion_models").symlink_to("unet")
    assert len(set(sources(tmp_path, "unet/flux.gguf", "diffusion_models/flux", "flux"))) == 1
    assert Checkpoints(tmp_path).names() == ["flux"]


def test_links_to_folders_change_no_default_and_offer_no_part_as_a_model(tmp_path):
    fill(tmp_path, "a/notes.txt", "m/model_index.json", "m/unet/w.safetensors")
    fill(tmp_path, "z/photo-v3/model_index.json")
    (tmp_path / "z/photo-v3/unet").symlink_to(tmp_path / "m/unet")
    (tmp_path / "z/latest").symlink_to("photo-v3")
    (tmp_path / "a/link").symlink_to(tmp_path / "m")
    (tmp_path / "a/broken.ckpt").symlink_to("nowhere")
    assert Checkpoints(tmp_path).names() == ["a/link", "m", "z/latest", "z/photo-v3"]
    assert Checkpoints(tmp_path).default() == "m"


def test_the_operators_name_for_a_file_serves_all_its_names(tmp_path):
    own = {"a/mix": str(fill(tmp_path, "a/mix.ckpt", "b/old.ckpt") / "a/mix.ckpt"), "b/old": "demo"}
    checkpoints = Checkpoints(tmp_path, named=own)
    assert [checkpoints.requested(each, {}) for each in ("mix", "old")] == ["a/mix", "b/old.ckpt"]


def test_folders_that_all_link_to_each_other_keep_their_names(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_scan, "MAX_REPEATED", 500)
    root = fill(tmp_path / "files", *(f"{each}/{each}.pt" for each in range(12)))
    for one, other in itertools.permutations(range(12), 2):
        (root / f"{one}/to-{other}").symlink_to(root / str(other))
    assert len(list(walk(root))) == 12
    files = named(tmp_path)
    assert {files.find(each).inner for each in ("11", "11/11")} == {"11/11.pt"}


def test_names_as_other_systems_write_them(tmp_path):
    on_a_mac = unicodedata.normalize("NFD", "été.pt")
    fill(tmp_path / "files", on_a_mac, "x.pt", "x.pt.safetensors", "A/y.pt", "a/y.pt")
    files = named(tmp_path, in_any_case=True)
    meant = {"été": on_a_mac, "X.PT": "x.pt", "A/y.pt": "A/y.pt", "a/y.pt": "a/y.pt"}
    assert {name: files.find(name).inner for name in meant} == meant
    with pytest.raises(NotFoundError, match=r"use A/y\.pt or a/y\.pt"):
        files.find("a\\Y")


def test_another_file_with_the_inode_size_and_time_of_the_first_is_no_move(tmp_path):
    first, second = fill(tmp_path / "files", "a/logo.pt") / "a/logo.pt", tmp_path / "files/b"
    named(tmp_path).find("logo")
    before = first.stat()
    first.write_text("b/logo.pt")
    os.utime(first, ns=(before.st_atime_ns, before.st_mtime_ns))
    first.parent.rename(second)
    with pytest.raises(NotFoundError, match=r"has meant a/logo\.pt"):
        named(tmp_path).find("logo")


def test_records_of_a_later_format_are_refused(tmp_path):
    fill(tmp_path / "files", "logo.pt")
    named(tmp_path).find("logo")
    (tmp_path / "names/FORMAT").write_text(json.dumps({"format": "warmkiln-names", "version": 2}))
    with pytest.raises(FailedPreconditionError, match="format version 2"):
        NameRecords(tmp_path)


def test_a_folder_that_grows_too_large_keeps_the_names_that_it_had(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MAX_FOLDER_FILES", 2)
    root, files = fill(tmp_path / "files", "a.pt"), named(tmp_path)
    files.find("a")
    fill(root, "b.pt", "c.pt")
    assert files.find("a").inner == "a.pt"
    with pytest.raises(FailedPreconditionError, match="thing_dir has over"):
        files.find("b")


def test_a_disk_whose_folders_show_no_change_is_read_again_for_an_unknown_name(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(folder_scan, "_stamp", lambda path: (1, 1, 1))
    monkeypatch.setattr(listing, "_TRUSTED_SECONDS", 0)
    root, files = fill(tmp_path / "files", "a.pt"), named(tmp_path)
    files.find("a")
    shutil.copy(root / "a.pt", root / "b.pt")
    assert files.find("b").inner == "b.pt"


def test_many_folders_are_not_checked_for_every_name_that_is_known(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "_PAUSE_SECONDS", 3600)
    root, files = fill(tmp_path / "files", *(f"{n}/x.pt" for n in range(300))), named(tmp_path)
    with pytest.raises(NotFoundError, match="or another's full name"):
        files.find("x")
    fill(root, "7/new.pt")
    assert files.find("new").inner == "7/new.pt"
    monkeypatch.delattr(folder_scan, "_stamp")
    assert files.find("7/x").inner == "7/x.pt"
