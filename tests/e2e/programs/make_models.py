"""Saves small models with real weights, in the folder given, as each library publishes them."""

import shutil
import sys
from pathlib import Path

import diffusers
import timm
import torch
import transformers

root = Path(sys.argv[1])
bert = transformers.BertModel(
    transformers.BertConfig(hidden_size=256, num_hidden_layers=1, num_attention_heads=4, vocab_size=16384)
)
bert.save_pretrained(root / "team/bert")
bert.save_pretrained(root / "team/sharded", max_shard_size="4MB")
for name in ("pickled", "weightless"):
    (root / "team" / name).mkdir()
    shutil.copy(root / "team/bert/config.json", root / "team" / name)
torch.save(bert.state_dict(), root / "team/pickled/pytorch_model.bin")
torch.save(bert.state_dict(), root / "team/legacy.pth", _use_new_zipfile_serialization=False)

unet = diffusers.UNet2DModel(
    sample_size=8, block_out_channels=(256,), down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",)
)
diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(root / "team/pipeline")
shutil.copytree(root / "team/pipeline", root / "team/bare-pipeline", ignore=shutil.ignore_patterns("*.safetensors"))
timm.models.save_for_hf(timm.create_model("resnet10t"), root / "team/resnet", safe_serialization=True)
