"""Rebuilds, without checkpointing or offloading, the runs whose step times time_model.py cites."""

import sys

import torch
from torch.nn import functional


def sd35():
    from diffusers import SD3Transformer2DModel
    from peft import LoraConfig

    model = SD3Transformer2DModel(
        num_layers=24,
        num_attention_heads=24,
        caption_projection_dim=1536,
        pos_embed_max_size=384,
        dual_attention_layers=tuple(range(13)),
        qk_norm="rms_norm",
    ).requires_grad_(False)
    model.add_adapter(
        LoraConfig(r=128, lora_alpha=128, lora_dropout=0.1, target_modules=["to_q", "to_k", "to_v", "to_out.0"])
    )
    model.bfloat16().train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    while True:
        latents, text, pooled = (torch.randn(3, *shape).bfloat16() for shape in ((16, 128, 128), (231, 4096), (2048,)))
        with torch.autocast("cuda", torch.bfloat16):
            predicted = model(latents, text, pooled, torch.rand(3)).sample
        functional.mse_loss(predicted.float(), latents.float()).backward()
        optimizer.step()
        optimizer.zero_grad()


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
    model = BertForSequenceClassification(BertConfig(**sizes, attn_implementation="eager")).train()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    while True:
        for _ in range(4):
            model(torch.randint(30_000, (1, 512)), labels=torch.randint(2, (1,))).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


def vit():
    """Checkpointed in the published run too."""
    import timm

    model = timm.create_model("vit_giant_patch14_dinov2", num_classes=45, img_size=224).bfloat16()
    model.set_grad_checkpointing()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    while True:
        functional.cross_entropy(model(torch.randn(32, 3, 224, 224).bfloat16()), torch.randint(45, (32,))).backward()
        optimizer.step()
        optimizer.zero_grad()


torch.set_default_device("cuda")
{"sd35": sd35, "bert": bert, "vit": vit}[sys.argv[1]]()
