"""The environment that our own processes give the libraries, before importing them."""

import logging
import os


def quiet_libraries() -> None:
    """No telemetry, and no advice meant for notebooks. An operator's own values win."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    os.environ.setdefault("NNCF_CI", "1")  # its only switch
    os.environ.setdefault("OLIVE_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "critical")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not os.isatty(2):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # diffusers imports torchao if it is installed, which then warns of its CUDA libraries.
    logging.getLogger("torchao").setLevel(logging.ERROR)
    os.environ.setdefault("TORCH_LOGS", "-torch.utils._pytree")
