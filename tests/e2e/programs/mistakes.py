"""Scripts that run out of memory on a 4 GiB card, each of which can also follow the advice that it gets.

    python mistakes.py '[[case, advice or null, number], ...]'

Each runs in a forked process of its own, as starting PyTorch costs more than any of them. A comment names the line that
the cause must point at.
"""

import argparse
import atexit
import copy
import gc
import json
import os
import re
import sys
import traceback

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

STEPS = 3


class Block(nn.Module):
    def __init__(self, width, fused=True):
        super().__init__()
        self.fused = fused
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def attend(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        if self.fused:
            return F.scaled_dot_product_attention(q, k, v)
        return (q @ k.transpose(-1, -2)).softmax(-1) @ v

    def forward(self, x):
        x = x + self.out(self.attend(self.norm1(x)).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, width, depth, fused=True):
        super().__init__()
        self.gradient_checkpointing = False
        with torch.device("cuda"):
            self.blocks = nn.ModuleList(Block(width, fused) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.gradient_checkpointing and self.training else block(x)
        return x


def convolutions(depth, channels=64):
    layers = [
        (nn.Conv2d(channels if at else 3, channels, 3, padding=1), nn.GroupNorm(8, channels), nn.SiLU())
        for at in range(depth)
    ]
    return nn.Sequential(*(layer for group in layers for layer in group)).cuda()


def linears(depth, width=4096, device="cuda"):
    return nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(depth)))


def noise(*shape, **options):
    return torch.randn(*shape, device="cuda", **options)


def train(model, batch, optimizer=None, steps=STEPS, **options):
    optimizer = optimizer or torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    for _ in range(steps):
        with torch.autocast("cuda", torch.bfloat16, enabled=options.get("autocast", False)):
            loss = model(batch()).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def case_activations(advice, number):
    parser = argparse.ArgumentParser()
    parser.add_argument("--train_batch_size", type=int, default=16)
    parser.add_argument("--cpu_offload_checkpointing", action="store_true")
    parser.add_argument("--text_encoder_gradient_checkpointing", action="store_true")
    parser.add_argument("--gradient_checkpointing", action="store_true")
    parser.add_argument("--mixed_precision", choices=["no", "fp16", "bf16"], default="no")
    options = parser.parse_args(number.split() if advice else [])
    model = Transformer(512, 8)
    model.gradient_checkpointing = options.gradient_checkpointing
    train(model, lambda: noise(options.train_batch_size, 1024, 512), autocast=options.mixed_precision == "bf16")


def case_plain_stack(advice, number):
    stack = convolutions(8)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = stack

        def forward(self, x):
            if advice == "checkpoint_sequential":
                return checkpoint_sequential(stack, number, x, use_reentrant=False)
            return stack(x)

    train(Net(), lambda: noise(number if advice == "smaller_batch" else 12, 3, 256, 256), autocast=advice == "autocast")


def case_attention(advice, number):
    train(Transformer(256, 8, fused=bool(advice)), lambda: noise(1, 6144, 256))


def case_state(advice, number):
    model = linears(18)
    optimizer = None
    if advice == "8bit_optimizer":
        import bitsandbytes

        optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())
    if advice == "half_weights":
        model.bfloat16()
    if advice == "lora":
        for layer in model.requires_grad_(False):
            layer.adapter = nn.Sequential(nn.Linear(4096, 8), nn.Linear(8, 4096)).cuda()
            layer.register_forward_hook(lambda module, inputs, output: output + module.adapter(inputs[0]))
    train(model, lambda: noise(512, 4096, dtype=model[0].weight.dtype), optimizer)


def case_optimizer_step(advice, number):
    model = linears(13)
    train(model, lambda: noise(8, 4096), torch.optim.AdamW(model.parameters(), fused=bool(advice) or None))


def case_unfused_optimizer(advice, number):
    model = linears(13)
    train(model, lambda: noise(8, 4096), torch.optim.NAdam(model.parameters(), foreach=not advice))


def case_late_zero_grad(advice, number):
    model = linears(24)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
    for _ in range(STEPS):
        loss = model(noise(2560, 4096)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if advice:
            optimizer.zero_grad()


def case_both_too_large(advice, number):
    model = Transformer(1024, 18)
    model.gradient_checkpointing = bool(advice) and "Checkpointing" in number
    batch = re.search(r"batch of (\d+)", number or "")
    optimizer = torch.optim.AdamW(model.parameters(), fused=bool(advice) and "fused=True" in number or None)
    if advice and "8bit" in number:
        import bitsandbytes

        optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())
    train(model, lambda: noise(int(batch[1]) if batch else 8, 1024, 1024), optimizer)


def case_eval_mode(advice, number):
    model = Transformer(512, 8).requires_grad_(False)
    model.gradient_checkpointing = True
    model.train(bool(advice))  # eval_mode
    adapter = nn.Linear(512, 512).cuda()
    train(Chain(adapter, model), lambda: noise(32, 1024, 512))


class Chain(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x):
        return self.second(self.first(x))


def case_one_checkpoint(advice, number):
    model = Transformer(512, 8)
    model.gradient_checkpointing = bool(advice)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        x = noise(16, 1024, 512)
        (model(x) if advice else checkpoint(model, x, use_reentrant=False)).mean().backward()  # one_checkpoint
        optimizer.step()


def case_gradient_penalty(advice, number):
    critic = convolutions(4)
    optimizer = torch.optim.SGD(critic.parameters(), 0.1)
    for _ in range(STEPS):
        mixed = noise(number or 12, 3, 256, 256, requires_grad=True)
        score = critic(mixed).sum()
        (slope,) = torch.autograd.grad(score, mixed, create_graph=True)  # gradient_penalty
        slope.square().mean().backward()
        optimizer.step()


def case_summed_losses(advice, number):
    model = convolutions(4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        total = 0
        for _ in range(6):
            loss = model(noise(1, 3, 512, 512)).mean()  # summed_losses
            loss.backward() if advice else None
            total = total + (loss.detach() if advice else loss)
        None if advice else total.backward()
        optimizer.step()


def case_retained_graph(advice, number):
    model = Transformer(512, 5)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        loss = model(noise(16, 1024, 512)).mean()
        loss.backward(retain_graph=not advice)  # retained_graph
        optimizer.step()


def case_preview(advice, number):
    model = Transformer(512, 6)
    train(model, lambda: noise(4, 1024, 512))

    def validate():
        for _ in range(3):
            with torch.set_grad_enabled(not advice):
                model(noise(32, 1024, 512)).mean().item()  # preview

    model.eval()
    validate()


def case_hidden_state(advice, number):
    cell = nn.GRUCell(4096, 4096).cuda()
    hidden = noise(512, 4096)
    for _ in range(50):
        with torch.set_grad_enabled(advice != "no_grad"):
            hidden = cell(noise(512, 4096), hidden.detach() if advice == "detach" else hidden)  # hidden_state


def case_metric(advice, number):
    class Scores(nn.Module):
        def __init__(self):
            super().__init__()
            self.preds = []

    model = Chain(linears(24), nn.Identity())
    model.scores = Scores()
    with torch.no_grad():
        for _ in range(40):
            first = model(noise(4, 1024, 4096))[:, 0]  # metric
            model.scores.preds.append(first.clone() if advice == "clone_slices" else first.cpu() if advice else first)


def case_growing_tensor(advice, number):
    model = linears(16)
    features = torch.empty(0, 4096, device="cpu" if advice else "cuda")
    with torch.no_grad():
        for _ in range(24):
            features = torch.cat([features, model(noise(4096, 4096)).to(features.device)])  # growing_tensor


def case_old_outputs(advice, number):
    model = nn.Sequential(linears(4, 1024), nn.Linear(1024, 128000)).cuda()
    with torch.no_grad():
        for _ in range(STEPS):
            logits = model(noise(3584, 1024))  # old_outputs
            logits.argmax(-1).cpu()
            if advice:
                del logits


def case_data_set(advice, number):
    rows = torch.empty(800_000, 1024, device="cpu" if advice else "cuda")  # data_set
    train(Transformer(1024, 2), lambda: rows[torch.randint(800_000, (4, 1024))].cuda())


def case_best_copy(advice, number):
    model = linears(12)
    optimizer, best = None, None
    for _ in range(2):
        optimizer = train(model, lambda: noise(8, 4096), optimizer, steps=2)
        state = model.state_dict()
        best = {name: value.cpu() for name, value in state.items()} if advice else copy.deepcopy(state)  # best_copy
    return best


def case_average(advice, number):
    model = linears(13)
    average = linears(13, device="meta").to_empty(device="cpu" if advice else "cuda").requires_grad_(False)
    train(model, lambda: noise(8, 4096))
    return average


def case_trials(advice, number):
    trials = []
    for _ in range(3):
        model = linears(7)
        trials.append((model, train(model, lambda: noise(8, 4096), steps=2)))
        if advice:
            del model, trials[:]
            gc.collect()


def case_rebuilt(advice, number):
    gc.disable()
    for _ in range(10):
        model = linears(7)
        model.register_forward_hook(lambda *_, itself=model: None)
        if advice:
            del model
            gc.collect()


def case_metric_with_gradients(advice, number):
    features, weights, total = convolutions(2).requires_grad_(False), nn.Conv2d(64, 1, 1).cuda(), 0
    for _ in range(80):
        total = total + weights(features(noise(1, 3, 512, 512)) ** 2).mean()  # metric_with_gradients


def case_statistics(advice, number):
    model, total = linears(2), torch.zeros(4096, 4096, device="cuda")
    for _ in range(16):
        hidden = model[0](noise(2**14, 4096))
        model[1](hidden).mean().backward()
        features = hidden * 2
        total += features.T @ features  # statistics


def case_many_boxes(advice, number):
    model, anchors = convolutions(2), noise(200_000, 2)
    for boxes in (10, 30, 20, 20, 1500):
        overlap = torch.max(noise(boxes, 1, 2), anchors).add(1).clamp(min=0).max()
        (model(noise(1, 3, 256, 256)).mean() * overlap).backward()


def case_forgot_to_freeze(advice, number):
    model, judge = linears(1), linears(32).requires_grad_(not advice)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(STEPS):
        judge(model(noise(256, 4096))).mean().backward()  # forgot_to_freeze
        optimizer.step()
        optimizer.zero_grad()


def case_upcast(advice, number):
    model = nn.Sequential(*(nn.Linear(8192, 8192, device="cuda", dtype=torch.half) for _ in range(18)))
    model.requires_grad_(False)[0].bias.requires_grad_(True)
    train(model, lambda: noise(8, 8192, dtype=torch.half))
    if not advice:
        model.float()  # upcast


def case_late_downcast(advice, number):
    model = linears(18, 8192, "meta").to_empty(device="cpu")
    model = model.to("cuda", torch.half) if advice else model.cuda().half()  # late_downcast
    with torch.no_grad():
        model(noise(8, 8192, dtype=torch.half))


def case_resume(advice, number):
    model = linears(13)
    torch.save(model.state_dict(), "resume.pt")
    saved = torch.load("resume.pt", map_location="cpu" if advice == "load_to_host" else None)  # resume
    model.load_state_dict(saved)
    if advice == "delete_checkpoint":
        del saved
    train(model, lambda: noise(8, 4096))


def case_large_validation(advice, number):
    model = convolutions(2)
    train(model, lambda: noise(4, 3, 256, 256))

    @torch.no_grad()
    def validate():
        model(noise(number or 128, 3, 256, 256))

    validate()


def case_rare_batch(advice, number):
    lengths = iter([512, 512, 512, 512 if advice else 2048, 512])
    train(Transformer(512, 6), lambda: noise(16, next(lengths), 512), steps=5)


def case_all_pairs(advice, number):
    model = linears(8)
    with torch.no_grad():
        points = model(noise(512, 4096))
        for rows in points.chunk(number or 1):
            (rows[:, None] - points).sum(-1)  # all_pairs


def case_vocabulary(advice, number):
    body, head = Transformer(512, 2), nn.Linear(512, 64_000).cuda()
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1)

    def loss_of(states):
        return F.cross_entropy(head(states), torch.zeros(len(states), dtype=torch.long, device="cuda"))  # vocabulary

    for _ in range(STEPS):
        states = body(noise(1, 5120, 512))[0]
        if advice:
            sum(checkpoint(loss_of, part, use_reentrant=False) for part in states.chunk(number)).backward()
        else:
            loss_of(states).backward()
        optimizer.step()
        optimizer.zero_grad()


def case_second_model(advice, number):
    frozen, adapter = linears(32).requires_grad_(False), linears(1)
    optimizer = torch.optim.SGD(adapter.parameters(), 0.1)

    @torch.no_grad()
    def log_validation():
        (frozen if advice else linears(32))(adapter(noise(8, 4096)))  # second_model

    for step in range(STEPS):
        frozen(adapter(noise(8, 4096))).mean().backward()
        optimizer.step()
        if step == 1:
            log_validation()


def case_upcast_data(advice, number):
    model = nn.Sequential(*(nn.Linear(8192, 8192, device="cuda", dtype=torch.bfloat16) for _ in range(12)))
    for weight in () if advice else model.parameters():
        weight.data = weight.data.float()  # upcast_data
    model.requires_grad_(False)[0].bias.requires_grad_(True)
    train(model, lambda: noise(512, 8192), autocast=True)


def case_replay_buffer(advice, number):
    model, replay = linears(24).requires_grad_(False), []
    model[0].requires_grad_(True)
    optimizer = torch.optim.SGD(model[0].parameters(), 0.1)
    for _ in range(10):
        for _ in range(8):
            replay.append(torch.randn(2048, 4096, device="cuda").to("cpu" if advice else "cuda"))  # replay_buffer
        batch = torch.cat([state.cuda() for state in replay[-3:]])
        model(batch[:8]).mean().backward()
        optimizer.step()


def case_gaps(advice, number):
    if advice:
        torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    model, kept = linears(1), []
    for megabytes in range(100, 420, 20):
        scratch = torch.empty(megabytes << 20, dtype=torch.uint8, device="cuda")
        del scratch
        kept.append(torch.empty((megabytes // 2 + 2) << 20, dtype=torch.uint8, device="cuda"))
    model(noise(8, 4096)).sum().backward()


def case_gather(advice, number):
    class Segmenter(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(3, 64, 8, 8), nn.ReLU(), nn.Conv2d(64, 150, 1))

        def forward(self, x, labels):
            scores = F.interpolate(self.body(x), x.shape[-2:], mode="bilinear")
            return F.cross_entropy(scores, labels)[None] if advice else scores

    model = nn.DataParallel(Segmenter().cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        x, labels = noise(12, 3, 448, 448), torch.zeros(12, 448, 448, dtype=torch.long, device="cuda")
        (model(x, labels).mean() if advice else F.cross_entropy(model(x, labels), labels)).backward()  # gather
        optimizer.step()


def case_preloaded(advice, number):
    class Images(torch.utils.data.Dataset):
        def __init__(self):
            self.images = None if advice else torch.empty(16_000, 3, 256, 256)  # preloaded

        def __getitem__(self, index):
            return torch.zeros(3, 256, 256)

    model = convolutions(1)
    loader = torch.utils.data.DataLoader(Images(), batch_size=2, sampler=range(8))
    batches = iter(loader)
    train(model, lambda: next(batches).cuda())


def join(name):
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{os.getcwd()}/{name}", rank=rank, world_size=int(os.environ["WORLD_SIZE"]))
    return rank


def case_one_rank(advice, number):
    rank = 0 if advice else join("one")
    model = linears(12)
    train(model if advice else nn.parallel.DistributedDataParallel(model, [rank]), lambda: noise(8, 4096))


def case_two_ranks(advice, number):
    rank = join(f"two-{advice}")
    model = linears(12)
    if advice == "fsdp":
        for module in (*model, model):
            torch.distributed.fsdp.fully_shard(module)
    else:
        model = nn.parallel.DistributedDataParallel(model, [rank], gradient_as_bucket_view=bool(advice))
    train(model, lambda: noise(8, 4096))


def case_two_ranks_load(advice, number):
    rank = join(f"load-{advice}")
    model = linears(22).requires_grad_(False)
    if rank == 0:
        torch.save(model.state_dict(), "shared.pt")
    dist.barrier()
    saved = torch.load("shared.pt", map_location="cpu" if advice else None)  # two_ranks_load
    model.load_state_dict(saved)
    model(noise(8, 4096))
    dist.barrier()


def case_healthy(advice, number):
    """What resembles a fault and is none: a pass that measures a shape, DataParallel, and an unrolled cell."""
    layers = [nn.Sequential(nn.Linear(256, 256), nn.ReLU()).cuda().eval() for _ in range(8)]
    x = noise(4096, 256)
    for layer in layers:
        x = layer(x)
    del x
    model, cell = nn.DataParallel(nn.Sequential(*layers)).train(), nn.GRUCell(256, 256).cuda()
    optimizer = torch.optim.SGD([*model.parameters(), *cell.parameters()], 0.1)
    for _ in range(6):
        features, hidden, loss = model(noise(4096, 256)), None, 0
        for _ in range(5):
            hidden = cell(features, hidden)
            loss = loss + hidden.mean()
        loss.backward()
        optimizer.step()


def fork(case, advice, number, rank, ranks):
    if pid := os.fork():
        return pid
    if ranks:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    try:
        globals()[f"case_{case}"](advice, number)
        print(f"RAN {case} {advice} {os.getpid()}\n", end="", flush=True)
    except Exception:
        traceback.print_exc()
    atexit._run_exitfuncs()
    os._exit(0)


if __name__ == "__main__":
    import torch._dynamo  # every optimizer imports it
    import torch.distributed.fsdp

    gc.freeze()
    for case, advice, number in json.loads(sys.argv[1]):
        ranks = 2 if case.startswith("two_ranks") else int(case == "one_rank" and not advice)
        for pid in [fork(case, advice, number, rank, ranks) for rank in range(max(ranks, 1))]:
            os.waitpid(pid, 0)
