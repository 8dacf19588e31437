"""The `models` folder of ComfyUI or AUTOMATIC1111, which has a folder for each kind of file."""

from dataclasses import dataclass
from pathlib import Path

# The names that those tools have for each. The first is the one that messages give.
CHECKPOINTS = "checkpoints", "Stable-diffusion"
TRANSFORMERS = "diffusion_models", "unet"
TEXT_ENCODERS = "text_encoders", "clip", "text_encoder"
VAES = "vae", "VAE"
IMAGE_ENCODERS = ("clip_vision",)
LORAS = "loras", "Lora"
EMBEDDINGS = ("embeddings",)
CONTROLNETS = "controlnet", "ControlNet", "model_patches"
UPSCALERS = "upscale_models", "ESRGAN", "RealESRGAN"
NO_MODELS = (*TEXT_ENCODERS, *IMAGE_ENCODERS, *VAES, *LORAS, *EMBEDDINGS, *CONTROLNETS, *UPSCALERS)


@dataclass(frozen=True)
class ModelTree:
    root: Path

    @staticmethod
    def at(root: Path | None) -> "ModelTree | None":
        """None for a plain folder of checkpoints."""
        is_tree = root and ModelTree(root).folders((*CHECKPOINTS, *TRANSFORMERS))
        return ModelTree(root) if root and is_tree else None

    @staticmethod
    def around(file: Path) -> "ModelTree | None":
        """The one in which a checkpoint or a transformer lies."""
        homes = (each for each in file.parents if each.name in (*CHECKPOINTS, *TRANSFORMERS))
        return next((ModelTree(each.parent) for each in homes), None)

    def folders(self, names: tuple[str, ...]) -> list[Path]:
        """Those that it has. One that is only a link to another counts once."""
        found = dict[Path, Path]()
        for folder in filter(Path.is_dir, (self.root / name for name in names)):
            found.setdefault(folder.resolve(), folder)
        return list(found.values())
