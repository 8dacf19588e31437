"""Three folders of files that all differ, and a server that says which of them a name gets."""

import hashlib
import itertools
import shutil
from contextlib import ExitStack

import torch

from tests.support import checkpoints, loras
from tests.support.servers import inference_server
from warmkiln import Client

SMALL = {"steps": 1, "width": 32, "height": 32, "seed": 1, "guidance_scale": 1}
KINDS = "model", "lora", "embedding"
_WIDTH, _MODELS = 48, 5
_LAYER = "unet.mid_block.attentions.0.transformer_blocks.0.attn2.to_k"


class Stock:
    """Writes a file of a kind, and gives the hash that a response has for it."""

    def __init__(self, home):
        self.base, self._numbers = checkpoints.write_tiny_sd2(home / "base"), itertools.count(1)
        self._models = itertools.cycle([self._tuned(home, each) for each in range(_MODELS)])

    def _tuned(self, home, number):
        folder = shutil.copytree(self.base, home / str(number))
        weights = folder / "unet" / checkpoints.WEIGHTS
        checkpoints.edit_weights(weights, lambda held: held["conv_out.bias"].add_(number + 1))
        return folder, checkpoints.load(folder, home / "data").hash

    def write(self, kind, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == "model":
            folder, digest = next(self._models)
            shutil.copytree(folder, path)
            return digest
        row = torch.full((1, _WIDTH), next(self._numbers) / 1000)
        pair = {f"{_LAYER}.lora_A.weight": row, f"{_LAYER}.lora_B.weight": torch.ones(64, 1)}
        tensors = pair if kind == "lora" else {"emb_params": row}
        if path.suffix == ".safetensors":
            loras.save(tensors, path)
        else:
            torch.save(tensors, path)
        settings = b"{}" if kind == "lora" else b""
        return hashlib.sha256(path.read_bytes() + settings).hexdigest()


class Shop:
    def __init__(self, stock, home, **settings):
        self.stock, self.data, self.edits = stock, home / "data", {}
        self.folders = {kind: home / kind for kind in KINDS}
        for each in self.folders.values():
            each.mkdir()
        self.settings = {f"{kind}_dir": each for kind, each in self.folders.items()}
        self.settings |= {"models": {"base": str(stock.base)}, "backend": "eager"} | settings
        self._running = ExitStack()

    def start(self):
        """Or starts again, on the same data directory."""
        self.close()
        server = inference_server(self.data, edits=self.edits, **self.settings)
        self.kiln = self._running.enter_context(Client(self._running.enter_context(server)))
        return self

    def close(self):
        self._running.close()

    def add(self, kind, inner):
        return self.stock.write(kind, self.folders[kind] / inner)

    def remove(self, kind, inner):
        path = self.folders[kind] / inner
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def draw(self, prompt="a", **fields):
        return self.kiln.generate(prompt, **SMALL | fields)

    def hash_of(self, kind, name):
        if kind == "model":
            return self.draw(model=name).model_hash
        if kind == "lora":
            return self.draw(f"a <lora:{name}>").lora_hashes[name]
        (digest,) = self.draw(f"a embedding:{name}, b").embedding_hashes.values()
        return digest
