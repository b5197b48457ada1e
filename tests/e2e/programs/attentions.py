"""Trains the hand-written attention of several libraries. The argument is the number of positions' square root."""

import sys

import torch
from diffusers.models.attention import TemporalBasicTransformerBlock
from diffusers.models.attention_processor import Attention, AttnProcessor
from torch import nn
from transformers import BertConfig, BertModel, GPT2Config, GPT2Model, LlamaConfig, LlamaModel, VivitConfig, VivitModel

side = int(sys.argv[1])
length, width = side * side, 32
SIZES = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": width}
EAGER = {"attn_implementation": "eager", "use_cache": False, "max_position_embeddings": length, "vocab_size": 8}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

temporal = TemporalBasicTransformerBlock(width, width, 4, 8)
temporal.attn1.set_processor(AttnProcessor())
models = nn.ModuleDict(
    {
        "diffusers": Attention(width, heads=4, dim_head=8, processor=AttnProcessor()),
        "diffusers_cross": Attention(width, width, heads=4, dim_head=8, upcast_softmax=True, processor=AttnProcessor()),
        "diffusers_temporal": temporal,
        "bert": BertModel(BertConfig(**SIZES, **EAGER, **NO_DROPOUT), add_pooling_layer=False),
        "gpt2": GPT2Model(GPT2Config(**SIZES, **EAGER, attn_pdrop=0.0, bos_token_id=0, eos_token_id=0)),
        "llama": LlamaModel(LlamaConfig(**SIZES, **EAGER, num_key_value_heads=2)),
        "vivit": VivitModel(
            VivitConfig(
                **SIZES,
                **NO_DROPOUT,
                image_size=side,
                num_frames=8,
                tubelet_size=[2, 2, 2],
                attn_implementation="eager",
            ),
            add_pooling_layer=False,
        ),
        "torch": nn.MultiheadAttention(width, 4, batch_first=True),
    }
).cuda()
optimizer = torch.optim.SGD(models.parameters(), lr=1e-3)
while True:
    x = torch.randn(1, length, width, device="cuda")
    mask = torch.zeros(1, 1, length - 3, device="cuda").index_fill_(2, torch.tensor([1], device="cuda"), -10000)
    results = [
        models["diffusers"](x),
        models["diffusers_cross"](x, x[:, 3:] * 2, attention_mask=mask),
        models["diffusers_temporal"](x.transpose(0, 1), num_frames=length),
        *(models[name](inputs_embeds=x).last_hidden_state for name in ("bert", "gpt2", "llama")),
        models["vivit"](torch.randn(1, 8, 3, side, side, device="cuda")).last_hidden_state,
        models["torch"](x, x, x)[0],
    ]
    optimizer.zero_grad()
    sum((result * torch.randn_like(result)).mean() for result in results).backward()
    optimizer.step()
