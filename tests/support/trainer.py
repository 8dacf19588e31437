"""Writes a LoRA key by key, and makes the same changes to diffusers' weights by their formulas."""

from uuid import uuid4

import torch

from tests.support import loras
from tests.support.pictures import EQUAL_DB, psnr
from tests.support.transformer_zoo import request_for


class Trainer:
    def __init__(self, zoo, model, part):
        self.model, self.plain_request, self.tensors = model, request_for(model), {}
        self._zoo, self._part, self._noise = zoo, part, torch.Generator().manual_seed(0)
        self.start_from(dict(getattr(zoo.pipeline(model), part).named_parameters()))

    def start_from(self, weights):
        self._base = {name: each.detach() for name, each in weights.items()}
        self.weights = {name: each.clone() for name, each in self._base.items()}

    def random(self, *size):
        return torch.randn(size, generator=self._noise)

    def add(self, change, *paths, rows=slice(None)):
        """`change` has the rows of each layer in turn."""
        weights = self._rows(paths, rows)
        for weight, own in zip(weights, change.split(list(map(len, weights))), strict=True):
            weight += own.view_as(weight)

    def pair(self, key, *paths, rows=slice(None), rank=loras.RANK, alpha=0, size=1, ends=None):
        weights, ends = self._rows(paths, rows), ends or ("lora_down", "lora_up")
        down = self.random(rank, *weights[0].shape[1:]) / weights[0][0].numel() ** 0.5
        up = size * self.random(sum(map(len, weights)), rank) / 2
        self.add(up @ down.flatten(1) * (alpha or rank) / rank, *paths, rows=rows)
        self.tensors |= {f"{key}.{ends[0]}.weight": down, f"{key}.{ends[1]}.weight": up}
        self.tensors |= {f"{key}.alpha": torch.tensor(float(alpha))} if alpha else {}

    def repeat(self, key, other, rows=slice(None)):
        """The same pair under another name, or some of its rows."""
        for end, own in {"lora_down.weight": slice(None), "lora_up.weight": rows}.items():
            self.tensors[f"{other}.{end}"] = self.tensors[f"{key}.{end}"][own].clone()

    def lengthen(self, path, rows=slice(None)):
        """DoRA. Gives each row's new length."""
        (weight,) = self._rows([path], rows)
        lengths = 0.1 + self.random(len(weight)).abs()
        weight *= (lengths / weight.norm(dim=1))[:, None]
        return lengths

    def request(self, scale=1.0):
        loras.save(self.tensors, self._zoo.lora_file(name := uuid4().hex))
        return self.plain_request | {"loras": [{"name": name, "scale": scale}]}

    def generate(self, kiln, scale=1.0, **options):
        return kiln.generate(**self.request(scale), **options)

    def check(self, kiln, scale=1.0, warns=False, **options):
        scaled = {name: each.lerp(self.weights[name], scale) for name, each in self._base.items()}
        plain, expected = (
            self._zoo.draw_with(each, self._part, **self.plain_request)
            for each in (self._base, scaled)
        )
        assert psnr(plain, expected) < EQUAL_DB, "the LoRA does not change the image"
        result = self.generate(kiln, scale, **options)
        assert psnr(result.images[0], expected) >= EQUAL_DB + 10
        assert bool(result.warnings) == warns, result.warnings
        return result

    def _rows(self, paths, rows):
        return [self.weights[f"{path}.weight"][rows] for path in paths]
