"""What people do to a pipeline after they have accelerated it, in a seeded order."""

import random
from collections import Counter
from functools import partial

import torch

from tests.support.pictures import EQUAL_DB, outcomes
from tests.support.scripts import decibels, draw, lora_for, make


class Changes:
    """Each one does the same to the pipeline under test and to a plain one."""

    def __init__(self, name, pipeline, seed):
        self.name, self.both, self.dice = name, (pipeline, make(name)), random.Random(seed)
        self.part = "unet" if hasattr(pipeline, "unet") else "transformer"
        targets = "to_q", "to_v", *["conv1"] * (self.part == "unet")
        self.files = [lora_for(self.both[1], number, targets) for number in range(3)]
        self.loaded, self.is_fused, self.offloading = [], False, None
        self.offload = "group_offload" if seed % 2 else "model_offload"

    def possible(self):
        names = ["load_state_dict", "write_through_data"]
        names += ["load_lora_weights"] * (len(self.loaded) < 3 and not self.is_fused)
        if self.loaded:
            names += ["unload_lora_weights", "unfuse_lora" if self.is_fused else "fuse_lora"]
            names += ["set_adapters"] * (not self.is_fused)
        # diffusers does not let a pipeline move, or change its kind of offloading.
        return names + ["to", self.offload] * (not self.offloading)

    def load_lora_weights(self):
        self.loaded.append(name := f"lora{len(self.loaded)}")
        for each in self.both:
            each.load_lora_weights(dict(self.files[len(self.loaded) - 1]), adapter_name=name)

    def set_adapters(self):
        names = self.dice.sample(self.loaded, self.dice.randint(1, len(self.loaded)))
        scales = [self.dice.uniform(-1.5, 1.5) for _ in names]
        for each in self.both:
            each.set_adapters(names, scales)

    def fuse_lora(self):
        self.is_fused = True
        for each in self.both:
            each.fuse_lora(lora_scale=-1.5)

    def unfuse_lora(self):
        self.is_fused = False
        for each in self.both:
            each.unfuse_lora()

    def unload_lora_weights(self):
        self.loaded, self.is_fused = [], False
        for each in self.both:
            each.unload_lora_weights()

    def load_state_dict(self):
        noise = torch.Generator().manual_seed(self.dice.getrandbits(32))
        state = getattr(self.both[1], self.part).state_dict()
        tuned = {n: t * (1 + 0.2 * torch.randn(t.shape, generator=noise)) for n, t in state.items()}
        assign = not self.offloading and self.dice.random() < 0.5
        for each in self.both:
            own = {name: tensor.clone() for name, tensor in tuned.items()}
            getattr(each, self.part).load_state_dict(own, assign=assign)

    def write_through_data(self):
        for each in self.both:
            weights = getattr(each, self.part).named_parameters()
            for name, weight in weights:
                if "conv2" in name or "to_out" in name:
                    weight.data.neg_()

    def to(self):
        for each in self.both:
            each.to(torch.bfloat16).to("cpu", torch.float32)

    def model_offload(self):
        self.offloading = "model"
        for each in self.both:
            # Loading a LoRA calls it again with no device, which then has to be a GPU.
            each.enable_model_cpu_offload = partial(each.enable_model_cpu_offload, device="cpu")
            each.enable_model_cpu_offload()

    def group_offload(self):
        self.offloading = kind = self.dice.choice(["block_level", "leaf_level"])
        cpu = torch.device("cpu")
        for each in self.both:
            model = getattr(each, self.part)
            model.enable_group_offload(cpu, offload_type=kind, num_blocks_per_group=2)


def follow_every_change(name, accelerate):
    made, visible = Counter(), set()
    for seed in range(2):
        handle = accelerate(pipeline := make(name))
        changes = Changes(name, pipeline, seed)
        before = draw(name, changes.both[1])
        for _ in range(12):
            possible = changes.possible()
            # A change that has been made seldom is likely, so that a short run has them all.
            (change,) = changes.dice.choices(possible, [8 ** -made[each] for each in possible])
            getattr(changes, change)()
            made[change] += 1
            expected = draw(name, changes.both[1])
            if decibels(expected, before) < EQUAL_DB:
                visible.add(change)
            assert decibels(draw(name, pipeline), expected) > EQUAL_DB + 30, change
            assert handle.engines and "EAGER" not in outcomes(handle.engines), handle.engines
            before = expected
    assert {"to", "model_offload", "group_offload"} <= made.keys(), made
    assert {"load_state_dict", "write_through_data", "set_adapters"} <= visible, visible
    assert {"load_lora_weights", "fuse_lora", "unload_lora_weights"} <= visible, visible
