"""Scripts that each need memory of one kind. python one_need_each.py NAME"""

import sys

import torch
from torch import nn


class Model(nn.Sequential):
    pass


def layers(count, width=4096):
    return Model(*(nn.Linear(width, width, bias=False) for _ in range(count)))


def train(model, *shape, optimizer=None, after_step=lambda: None, half=False):
    while True:
        with torch.autocast("cuda", enabled=half):
            loss = model(torch.randn(shape, device="cuda", requires_grad=True)).float().mean()
        loss.backward()
        if optimizer:
            optimizer.step()
        model.zero_grad()
        after_step()


def cheap_activations():
    train(Model(*(nn.Sequential(*(nn.SiLU() for _ in range(4)), nn.Dropout()) for _ in range(16))), 2**25)


def saved_products():
    shared = nn.Linear(16384, 16384, bias=False, device="cuda")
    train(Model(*(nn.Sequential(shared) for _ in range(48))), 2**12, 16384)


def frozen_weights_that_move_late():
    nn.Linear(2, 2).cuda()(torch.ones(2, device="cuda"))
    train(layers(160).requires_grad_(False).cuda(), 8, 4096)


def trained_weights():
    model = layers(160).cuda()
    train(model, 8, 4096, optimizer=torch.optim.AdamW(model.parameters()))


def gradients_of_casts():
    model = layers(160).cuda()
    train(model, 8, 4096, optimizer=torch.optim.AdamW(model.parameters()), half=True)


def optimizer_temporaries():
    model = layers(24).cuda()
    train(model, 8, 4096, optimizer=torch.optim.AdamW(model.parameters()))


def an_average():
    model = layers(32).cuda()
    shadows = [[parameter.detach().clone() for parameter in model.parameters()] for _ in range(2)]
    train(model, 8, 4096, after_step=lambda: torch._foreach_lerp_(shadows[0], shadows[1], 0.1))


def grown_state():
    points = [nn.Parameter(torch.ones(2**25, device="cuda")) for _ in range(8)]
    optimizer = torch.optim.Adam([{"params": [one]} for one in points])
    while True:
        sum(group["params"][0][0] for group in optimizer.param_groups).backward()
        optimizer.step()
        optimizer.zero_grad()
        for state in optimizer.state.values():
            state["exp_avg"], state["exp_avg_sq"] = (torch.cat([state[key]]) for key in ("exp_avg", "exp_avg_sq"))


def a_checkpoint():
    model = layers(32).cuda()
    torch.save(model.state_dict(), "weights.pt")
    checkpoint = torch.load("weights.pt")
    model.load_state_dict(checkpoint)
    train(model, 8, 4096)


def cached_casts():
    blocks = Model(*layers(64)).cuda()
    blocks.forward = lambda x: x + torch.no_grad()(nn.Sequential.forward)(blocks, x)
    train(blocks, 8, 4096, half=True)


def replicated():
    torch.distributed.init_process_group("nccl")
    torch.cuda.set_device(torch.distributed.get_rank())
    model = nn.parallel.DistributedDataParallel(layers(48).cuda())
    return model, torch.optim.AdamW(model.parameters())


def replicas():
    model, optimizer = replicated()
    train(model, 8, 4096, optimizer=optimizer)


def replicas_that_clear_gradients_late():
    model, optimizer = replicated()
    while True:
        loss = model(torch.ones(8, 4096, device="cuda")).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def one_huge_tensor():
    train(Model(nn.Sequential(nn.Linear(16, 2**14), nn.GELU(), nn.Linear(2**14, 16))).cuda(), 2**18, 16)


def huge_tensors_beside_large_weights():
    wide = (nn.Linear(2**13, 2**13, bias=False) for _ in range(8))
    train(Model(nn.Sequential(nn.Linear(16, 2**13), *wide, nn.Linear(2**13, 16))).cuda(), 2**19, 16)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Unsliceable(nn.Sequential):
    def forward(self, x):
        return super().forward(x - x.mean(0))


def huge_arguments():
    """Of 2 GiB, as are the block's result and their gradients."""
    block = Residual(nn.LayerNorm(512), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512))
    train(Unsliceable(nn.Linear(4, 512), block, nn.Linear(512, 4)).cuda(), 2**20, 4)


def weights_of_a_stateless_optimizer():
    widths = (256, 256, 256, 2048, 2048, 2048, 2048, 256)
    model = Model(*(nn.Sequential(*map(nn.Linear, widths, widths[1:])) for _ in range(64)))
    train(model.cuda(), 64, 256, optimizer=torch.optim.SGD(model.parameters(), 0.1))


def many_small_weights():
    widths = [*[1024] * 28, 128] * 25
    model = Model(*map(nn.Linear, widths, widths[1:])).cuda()
    train(model, 64, 1024, optimizer=torch.optim.SGD(model.parameters(), 0.1))


class Attention(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return (x @ x.mT).softmax(-1) @ x


def attention():
    train(Model(Attention(128, 128)).cuda(), 32, 2**15, 128)


def compiled():
    blocks = (nn.Sequential(nn.Linear(512, 4096), nn.GELU(), nn.Linear(4096, 512)) for _ in range(6))
    train(torch.compile(Model(*blocks).cuda()), 49152, 512)


def compiled_products():
    shared = nn.Linear(16384, 16384, bias=False, device="cuda").requires_grad_(False)
    train(Model(*(torch.compile(nn.Sequential(shared, nn.SiLU(), shared, nn.SiLU())) for _ in range(24))), 2**12, 16384)


def compiled_weights():
    model = Model(*(torch.compile(layers(4)) for _ in range(40))).cuda()
    train(model, 8, 4096, optimizer=torch.optim.AdamW(model.parameters()))


def compiled_casts():
    model = Model(*(torch.compile(layers(2)) for _ in range(40))).cuda()
    train(model.requires_grad_(False), 8, 4096, half=True)


def gaps():
    kept = []
    for megabytes in range(100, 420, 20):
        torch.empty(megabytes << 20, dtype=torch.uint8, device="cuda")
        kept.append(torch.empty((megabytes // 2 + 2) << 20, dtype=torch.uint8, device="cuda"))
    train(layers(1).cuda(), 8, 4096)


globals()[sys.argv[1]]()
