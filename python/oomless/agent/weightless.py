"""from_pretrained on a folder that has a model's config and no weights.

The model is built once on the meta device to learn its tensors. The library then loads, in its usual way, from a
temporary folder that adds their header.
"""

from __future__ import annotations

import copy
import functools
import os
import tempfile
from typing import Any, Callable

import torch

from oomless.agent import gateway, safetensors_files

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf", ".flashpack")
_LFS_POINTER = b"version https://git-lfs"


def _is_weights(path: str) -> bool:
    if not path.endswith(_WEIGHT_SUFFIXES) or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(_LFS_POINTER)) not in (b"", _LFS_POINTER)


def _lacks_weights(folder: str) -> bool:
    if not os.path.isfile(os.path.join(folder, "config.json")):
        return False
    return not any(_is_weights(os.path.join(folder, name)) for name in os.listdir(folder))


def _support(base: Any, stem: str, build: Callable[[Any, str, dict[str, Any]], Any]) -> None:
    original = base.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
        folder = os.path.join(str(pretrained_model_name_or_path), options.get("subfolder") or "")
        if not _lacks_weights(folder):
            return original(cls, pretrained_model_name_or_path, *args, **options)
        gateway.note("A model's folder has no weights, so its config alone was used; the real run needs them.")
        with torch.device("meta"):
            tensors = build(cls, folder, options).state_dict()
        with tempfile.TemporaryDirectory() as completed:
            for name in os.listdir(folder):
                if not name.endswith(_WEIGHT_SUFFIXES) and ".index." not in name:
                    os.symlink(os.path.abspath(os.path.join(folder, name)), os.path.join(completed, name))
            with open(os.path.join(completed, f"{stem}.safetensors"), "wb") as file:
                safetensors_files.write(file, tensors, {"format": "pt"})
            kept = {
                key: value for key, value in options.items() if key not in ("subfolder", "variant", "use_safetensors")
            }
            return original(cls, completed, *args, **kept)

    base.from_pretrained = classmethod(from_pretrained)


def support_diffusers(module: Any) -> None:
    _support(
        module.ModelMixin, "diffusion_pytorch_model", lambda cls, folder, _: cls.from_config(cls.load_config(folder))
    )


def support_transformers(module: Any) -> None:
    def build(cls: Any, folder: str, options: dict[str, Any]) -> Any:
        config = options.get("config")
        if not hasattr(config, "to_dict"):
            config, _ = cls.config_class.from_pretrained(
                folder, return_unused_kwargs=True, **{**options, "subfolder": ""}
            )
        return cls(copy.deepcopy(config))

    _support(module.PreTrainedModel, "model", build)
