"""Files come, go, move and get links under a running server, and no name gets a wrong one."""

import os
import random
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path, PurePosixPath

import pytest

from tests.support.named_files import KINDS, Shop
from warmkiln import NotFoundError

HOMES, STEMS = ("", "a", "b"), ("x", "x-2")
LINK = "c"  # a link to one of the homes


class Folder:
    """One of the server's folders, and what each name may get. It shares no code with ours."""

    def __init__(self, shop, kind, chance):
        self.shop, self.kind, self.chance, self.root = shop, kind, chance, shop.folders[kind]
        self.endings = ("",) if kind == "model" else (".pt", ".safetensors")
        self.hashes = {}  # by real path
        self.earlier = defaultdict(set)  # by path: each hash and real path since the last reload
        self.meant = {}  # by name: its last hash, and where that was
        for home in HOMES:
            (self.root / home).mkdir(exist_ok=True)

    def any_path(self):
        home, stem, ending = map(self.chance.choice, (HOMES, STEMS, self.endings))
        return PurePosixPath(home, stem + ending)

    def now(self):
        paths = (
            PurePosixPath(home, stem + ending)
            for home in (*HOMES, LINK)
            for stem in STEMS
            for ending in self.endings
        )
        real = {each: os.path.realpath(self.root / each) for each in paths}
        return {each: (self.hashes[r], r) for each, r in real.items() if Path(r).exists()}

    def change(self):
        """Gives the path that it changed."""
        how = self.chance.choice(["add", "add", "add", "remove", "remove", "move", "link", "fork"])
        path, other = self.any_path(), self.chance.choice([*self.now()] or [None])
        source = other and os.path.realpath(self.root / other)
        is_apart = other and other.suffix == path.suffix and source != str(self.root / path)
        if how == "remove" and other:
            self.shop.remove(self.kind, path := other)
        elif how == "fork":
            self.shop.remove(self.kind, LINK)
            (self.root / LINK).symlink_to(self.chance.choice(HOMES[1:]))
        else:
            self.shop.remove(self.kind, path)
            if how == "link" and is_apart:
                (self.root / path).symlink_to(source)
            elif how == "move" and is_apart:
                Path(source).rename(self.root / path)
                self.hashes[str(self.root / path)] = self.hashes[source]
            else:
                self.hashes[str(self.root / path)] = self.shop.add(self.kind, path)
        self.note()
        return path

    def note(self):
        for path, version in self.now().items():
            self.earlier[path].add(version)

    def renewed(self):
        self.earlier.clear()
        self.note()

    def ask(self, name):
        """Gives how it went."""
        now = self.now()
        named = [each for each in now if name in (str(each), str(each.with_suffix("")))]
        rivals = {now[each] for each in named or (e for e in now if name in (e.name, e.stem))}
        try:
            digest = self.shop.hash_of(self.kind, name)
        except NotFoundError as error:
            assert not (len(rivals) == 1 and ("/" in name or name not in self.meant)), error
            assert " use " in str(error) or not rivals, error
            return "moved" if len(rivals) == 1 else "several" if rivals else "unknown"
        sources = {
            (path, real)
            for path, versions in self.earlier.items()
            for own, real in versions
            if own == digest
            and name in (str(path), str(path.with_suffix("")), path.name, path.stem)
        }
        is_current = len(rivals) == 1 and digest == next(iter(rivals))[0]
        is_a_copy = any(now.get(path) != (digest, real) for path, real in sources)
        assert is_current or is_a_copy, f"{self.kind} {name} got a file that it does not mean"
        places = {place for path, real in sources for place in (path.parent, real)}
        before, were = self.meant.get(name, (digest, places))
        assert digest == before or places & were, f"{self.kind} {name} moved to another folder"
        self.meant[name] = digest, places
        return "served" if is_current else "copy"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(9))
def test_every_answer_is_from_the_file_that_its_name_means(stock, tmp_path, seed):
    chance, outcomes = random.Random(seed), Counter()
    with closing(Shop(stock, tmp_path.resolve(), max_open_checkpoints=2)) as shop:
        folders = [Folder(shop, kind, chance) for kind in KINDS]
        shop.start()
        for step in range(1, 91):
            (folder,) = chance.choices(folders, weights=(1, 2, 2))
            path = folder.change()
            names = [path.stem, str(path), str(path.with_suffix("")), str(folder.any_path())]
            outcomes.update(map(folder.ask, dict.fromkeys(names)))
            if step % 15 == 0:
                (shop.start if step == 45 else shop.kiln.reload)()
                for each in folders:
                    each.renewed()
                    outcomes.update(map(each.ask, STEMS))
    assert outcomes.keys() == {"served", "copy", "several", "moved", "unknown"}
