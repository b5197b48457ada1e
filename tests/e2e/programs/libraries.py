"""The libraries that trainers use, on the virtual GPU. docs/support.md lists them."""

import ctypes

import cases
import torch
from torch import nn

MIB = 2**20


def case_pynvml():
    import pynvml

    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    held = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda")
    memory = pynvml.nvmlDeviceGetMemoryInfo(card)
    assert (memory.free, memory.total) == torch.cuda.mem_get_info()
    assert pynvml.nvmlDeviceGetComputeRunningProcesses(card)[0].usedGpuMemory == memory.used > held.numel()
    assert pynvml.nvmlDeviceGetName(card) == torch.cuda.get_device_name()
    fabric = pynvml.c_nvmlGpuFabricInfoV_t()  # PyTorch 2.13 asks before it makes an expandable segment
    pynvml.nvmlDeviceGetGpuFabricInfoV(card, ctypes.byref(fabric))
    assert fabric.state == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED


def case_torchvision_operators():
    from torchvision import ops

    boxes = torch.tensor([[0, 0, 10, 10], [1, 1, 10, 10], [20, 20, 30, 30.0]], device="cuda")
    assert ops.nms(boxes, torch.tensor([0.9, 0.8, 0.7], device="cuda"), 0.5).tolist() == [0, 2]
    features = torch.randn(1, 256, 64, 64, device="cuda", requires_grad=True)
    ops.roi_align(features, [boxes], 7).sum().backward()
    offsets, weight = torch.zeros(1, 18, 64, 64, device="cuda"), torch.randn(8, 256, 3, 3, device="cuda")
    assert ops.deform_conv2d(features, offsets, weight, padding=1).shape == (1, 8, 64, 64)


def case_bitsandbytes_adam():
    import bitsandbytes

    layer = nn.Linear(4096, 4096, bias=False).cuda()  # 64 MiB
    optimizer = bitsandbytes.optim.AdamW8bit(layer.parameters())
    layer(torch.randn(8, 4096, device="cuda")).sum().backward()
    before = torch.cuda.memory_allocated()
    optimizer.step()
    assert 32 <= (torch.cuda.memory_allocated() - before) / MIB < 34


def case_bitsandbytes_paged_adam():
    import bitsandbytes

    layer = nn.Linear(4096, 4096, bias=False).cuda()
    optimizer = bitsandbytes.optim.PagedAdamW8bit(layer.parameters())
    layer(torch.randn(8, 4096, device="cuda")).sum().backward()
    before = torch.cuda.memory_allocated()
    optimizer.step()
    assert torch.cuda.memory_allocated() - before < 2 * MIB


def case_peft():
    import peft

    model = nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 2048)).cuda()
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["0", "1"]))
    model(torch.randn(8, 2048, device="cuda")).sum().backward()
    assert sum(weight.grad.numel() for weight in model.parameters() if weight.grad is not None) == 4 * 8 * 2048


def case_text_generation_ends():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1)).cuda().eval()
    for sampling in (False, True):
        tokens = model.generate(torch.tensor([[5, 6, 7]], device="cuda"), max_new_tokens=6, do_sample=sampling)
        assert tokens.shape == (1, 9)


cases.run(globals())
