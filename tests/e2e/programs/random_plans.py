"""Trains random models with random side effects, some of which start late, with and without a random plan.

python random_plans.py DEVICE FIRST-SEED COUNT [SEED...]. It prints the seeds whose two runs differ, and how often each
fix acted. On the virtual GPU it needs `check --compute-all`.
"""

import collections
import contextlib
import copy
import ctypes
import gc
import io
import itertools
import json
import random
import sys

import numpy as np
import torch
from oomless.runtime.plan import Fix
from oomless.runtime.runtime import Runtime
from torch import nn
from torch.utils.checkpoint import checkpoint

DEVICE = sys.argv[1]
ROWS, WIDTH, STEPS = 8, 4, 3


class World:
    """Everything outside the model that its layers read and change."""

    def __init__(self):
        self.step, self.calls, self.multiplier, self.log, self.terms = 0, 0, 1.0, [], []
        self.python, self.numpy = random.Random(1), np.random.default_rng(1)
        self.torch = torch.Generator(DEVICE).manual_seed(1)
        self.ticks = itertools.count()
        self.array = np.ones(WIDTH, np.float32)


world = World()


class Doubled(torch.autograd.Function):
    """A kernel outside the dispatcher. The virtual GPU's memory is the host's, so ctypes can play one."""

    @staticmethod
    def forward(ctx, x):
        result = x.contiguous().clone()
        values = (ctypes.c_float * result.numel()).from_address(result.data_ptr())
        np.ctypeslib.as_array(values)[:] *= 2
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0)


def count_in_module(layer, x):
    layer.count += 1
    return x * (1 + 1 / layer.count)


def count_in_global(layer, x):
    world.calls += 1
    return x * (1 + 1 / world.calls)


def remember(layer, x):
    world.log.append(tuple(x.shape))
    return x


def add_a_term(layer, x):
    world.terms.append(x.float().square().mean())
    return x


def update_buffer(layer, x):
    y = x * layer.mean
    layer.mean.data.mul_(0.5).add_(0.25)
    return y


def average_into_buffer(layer, x):
    y = (x + layer.mean).sin()
    layer.mean.lerp_(x.detach().float().mean(0), 0.5)
    return y


def clamp_weight(layer, x):
    layer.weight.data.mul_(0.9)
    return x


def replace_weight(layer, x):
    layer.weight.data = layer.weight.data * 0.9
    return x


def replace_activation(layer, x):
    y = x.sin()
    x.data = x.data * 0.5
    return y + x.cos()


def overwrite_activation(layer, x):
    y = x.exp()
    y.data.mul_(0.5)
    return y


def refill_array(layer, x):
    y = x + torch.from_numpy(world.array).to(x.device)
    world.array += 0.25
    return y


def hook_gradient(layer, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: world.log.append(tuple(gradient.shape)))
    return x


def write_part(layer, x):
    y = torch.empty_like(x)
    y[:, :2], y[:, 2:] = x[:, 2:].cos(), x[:, :2]
    return y.t().mul_(0.5).t()


EFFECTS = {
    "nothing": lambda layer, x: x,
    "dropout": lambda layer, x: nn.functional.dropout(x, 0.25),
    "python generator": lambda layer, x: x * (1 + world.python.random()),
    "global generator": lambda layer, x: x * (1 + random.random() + np.random.random()),
    "numpy generator": lambda layer, x: x * torch.from_numpy(world.numpy.random(WIDTH)).to(x),
    "torch generator": lambda layer, x: x * torch.rand(WIDTH, generator=world.torch, device=DEVICE),
    "iterator": lambda layer, x: x * (1 + next(world.ticks) % 3),
    "multiplier": lambda layer, x: x + x.sin() * world.multiplier,
    "weight twice": lambda layer, x: x @ layer.weight,
    "mixes rows": lambda layer, x: x - x.mean(0),
    "counts rows": lambda layer, x: x * 4 / len(x),
    "branches": lambda layer, x: x * 2 if x.sum() > 0 else x,
    "in place": lambda layer, x: x.relu_(),
    "foreign kernel": lambda layer, x: Doubled.apply(x.float()),
    "own backward": lambda layer, x: Centred.apply(x),
    "own checkpoint": lambda layer, x: checkpoint(torch.cos, x, use_reentrant=False),
    "no gradient": lambda layer, x: x + x.detach().abs(),
    **{
        function.__name__: function
        for function in (
            *(count_in_module, count_in_global, remember, add_a_term, update_buffer, average_into_buffer),
            *(clamp_weight, replace_weight, replace_activation, overwrite_activation, refill_array, hook_gradient),
            write_part,
        )
    },
}


class Layer(nn.Linear):
    def __init__(self, effect, start, is_frozen):
        super().__init__(WIDTH, WIDTH)
        self.effect, self.start, self.count = effect, start, 0
        self.register_buffer("mean", torch.ones(WIDTH))
        self.requires_grad_(not is_frozen)

    def forward(self, x):
        x = super().forward(x)
        return (EFFECTS[self.effect](self, x) if world.step >= self.start else x).tanh()


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def draw_shape(draw, depth):
    if depth == 0 or (depth < 2 and draw.random() < 0.5):
        if draw.random() < 0.15:
            return (draw.choice(["BatchNorm1d", "LayerNorm", "spectral_norm"]),)
        return ("Layer", draw.choice(sorted(EFFECTS)), draw.randrange(STEPS), draw.random() < 0.3)
    return [draw.choice(["Sequential", "Residual"]), *(draw_shape(draw, depth - 1) for _ in range(2))]


def build(shape):
    kind, *rest = shape
    if isinstance(shape, list):
        return {"Sequential": nn.Sequential, "Residual": Residual}[kind](*map(build, rest))
    if kind == "spectral_norm":
        return nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH))
    return Layer(*rest) if kind == "Layer" else getattr(nn, kind)(WIDTH)


SLICES = {"ranks": {"0": 2}, "inputs": {"0": 0}, "outputs": {"0": 0}}


def draw_module_fixes(draw, name, shape, may_round, is_offloaded=False):
    options = {
        "recompute": {},
        "offload_activations": {"min_bytes": 1, "window": draw.choice([0, 256, 4096])},
        "offload_module": {
            "min_bytes": 1,
            "block_bytes": draw.choice([1, 4096]),
            "read_only": draw.random() < 0.7,
            "all_parameters": draw.random() < 0.6,
            "gradients": draw.random() < 0.7,
            "from_start": draw.random() < 0.3,
        },
        "slice_call": {**SLICES, "elements": draw.choice([2, 3, 4]) * WIDTH},
    }
    kinds = ["recompute", "offload_activations", *["offload_module"] * (not is_offloaded), *["slice_call"] * may_round]
    chosen = [kind for kind in kinds if draw.random() < 0.35]
    fixes = [(kind, name, options[kind]) for kind in chosen]
    if isinstance(shape, list):
        if draw.random() < 0.3:
            fixes.append(("recompute", f"{name}.{{0..1}}", {"run": 2}))
        for index, part in enumerate(shape[1:]):
            is_inside = is_offloaded or "offload_module" in chosen
            fixes += draw_module_fixes(draw, f"{name}.{index}", part, may_round, is_inside)
    return fixes


class OwnOptimizer(torch.optim.Optimizer):
    """It mixes its parameters, and counts its own steps."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        world.log.append("step")
        trained = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        norm = 1 + sum(p.grad.square().sum() for p in trained)
        for p in trained:
            p.sub_(self.state[p].setdefault("sum", torch.zeros_like(p)).add_(p.grad / norm), alpha=0.05)


OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9),
    "own": lambda parameters: OwnOptimizer(parameters, 0.05),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.01),
}
HABITS = (
    *("feature hook", "write weights before backward", "write input before backward", "unfreeze", "two forwards"),
    *("two backwards", "reset state", "replace state", "save and load", "average", "swap weights", "penalty"),
    *("default dtype", "validate", "write through state_dict"),
    *("accumulate", "clip", "keep gradients", "write gradients in a hook", "skip a step"),
)


def draw_case(seed):
    draw = random.Random(seed)
    may_round = draw.random() < 0.35
    shape = draw_shape(draw, 2)
    fixes = draw_module_fixes(draw, "ROOT.body", shape, may_round)
    fixes += [("offload_module", "ROOT#2", {"min_bytes": 1, "late": True})] * (draw.random() < 0.7)
    fixes += [("autocast_cache_off", "*", {})] * (draw.random() < 0.5)
    fixes += [("offload_tensors", "random_plans.py", {"code": "shadow = ", "min_bytes": 1})] * (draw.random() < 0.7)
    fixes += [("load_to_host", "*", {"min_bytes": 1})] * (draw.random() < 0.5)
    fixes += draw.choice(
        [[], [("group_optimizer", "*", {"group_bytes": 1})]]
        + [[("offload_optimizer", "*", {"group_bytes": 100, "share": share})] for share in (0.5, 1)]
        + [[("offload_optimizer", "*", {"group_bytes": 100, "disk": ".", "disk_share": 0.7, "min_bytes": 1})]]
    )
    script = {
        "shape": shape,
        # Adam and half precision turn rounding into large differences.
        "optimizer": draw.choice(["SGD", "own"] + ["AdamW"] * (not may_round)),
        "autocast": not may_round and draw.random() < 0.3,
        "habits": {habit: draw.randrange(STEPS) for habit in draw.sample(HABITS, 3)},
    }
    if seed % 2 and "write input before backward" not in script["habits"]:  # that would stop the run
        for _, _, options in (fix for fix in fixes if fix[0] == "slice_call"):
            options["offload"] = True
    return script, fixes, may_round


def scale_gradient(parameter):
    parameter.grad.mul_(0.5)


def train(root, shape, optimizer, autocast, habits):
    """Returns every number that the script can see afterwards."""
    global world
    world = World()
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    model = type(root, (nn.Sequential,), {})(collections.OrderedDict(first=nn.Linear(WIDTH, WIDTH), body=build(shape)))
    model.to(DEVICE)
    average = copy.deepcopy(model).requires_grad_(False) if "average" in habits else None
    shadow = [parameter.detach().clone() for parameter in model.parameters()]
    listed = model.state_dict() if habits.get("write through state_dict") == 0 else None
    optimizer = OPTIMIZERS[optimizer](list(model.parameters()))
    numbers = []

    def does(habit):
        return world.step >= habits.get(habit, STEPS)

    for world.step in range(STEPS):
        if world.step == habits.get("feature hook"):
            for part in list(model.body.modules())[-2:]:
                part.register_forward_hook(lambda module, inputs, output: add_a_term(module, remember(module, output)))
        if world.step == habits.get("write gradients in a hook"):
            for parameter in (p for p in model.parameters() if p.requires_grad):
                parameter.register_post_accumulate_grad_hook(scale_gradient)
        if does("unfreeze"):
            model.requires_grad_(True)
        x = torch.randn(ROWS, WIDTH, device=DEVICE, requires_grad=does("penalty"))
        world.multiplier = 1.0
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            hidden = model.first(x)
            loss = model.body(hidden).float().square().mean()
            if does("two forwards"):
                loss = loss + model(x * 2).float().abs().mean()
        if does("penalty"):
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss, world.multiplier = loss + sum(world.terms), 0.0
        world.terms.clear()
        if does("write weights before backward"):
            for parameter in model.parameters():
                parameter.data.add_(0.01)
        if does("write through state_dict"):
            for value in (listed or model.state_dict()).values():
                value.data.add_(1 if value.dtype == torch.int64 else 0.01)
        if does("write input before backward"):
            hidden.data.mul_(0.5)
        torch.set_default_dtype(torch.float64 if does("default dtype") else torch.float32)
        try:
            if does("two backwards"):
                loss.backward(retain_graph=True)
            loss.backward()
        finally:
            torch.set_default_dtype(torch.float32)
        if does("clip"):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        if world.step != habits.get("skip a step"):
            optimizer.step()
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        numbers += [loss, *(one.detach() if does("keep gradients") else one.clone() for one in gradients)]
        del gradients
        if not does("accumulate"):
            optimizer.zero_grad()
        after_step(model, average, optimizer, does, numbers)
        torch._foreach_lerp_(shadow, [parameter.data for parameter in model.parameters()], 0.5)
    numbers += (*model.state_dict().values(), *shadow)
    numbers += (value for state in optimizer.state_dict()["state"].values() for value in state.values())
    numbers += [torch.rand(2, device=DEVICE), torch.rand(2, device=DEVICE, generator=world.torch), torch.rand(2)]
    facts = [world.calls, world.log, world.python.random(), world.numpy.random(), next(world.ticks), random.random()]
    facts += [np.random.random(), [getattr(part, "count", 0) for part in model.modules()]]
    facts += [[str(number.device) for number in numbers], world.array.tolist()]
    return torch.cat([number.detach().cpu().double().flatten() for number in numbers]), facts


def after_step(model, average, optimizer, does, numbers):
    states = [state for state in optimizer.state.values() if state]
    for state, (key, value) in ((one, item) for one in states for item in list(one.items()) if item[1].dim()):
        if does("reset state"):
            value.mul_(0.5)
        if does("replace state"):
            state[key] = torch.cat([value[:1], torch.zeros_like(value[1:], device=DEVICE)])
    if does("save and load"):
        file = io.BytesIO()
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        file.seek(0)
        weights, state = torch.load(file)
        numbers += (value * 1 for value in weights.values())
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    if does("swap weights"):
        for parameter in model.parameters():
            parameter.data = parameter.data * 0.95
    if does("average"):
        for slow, fast in zip(average.parameters(), model.parameters()):
            slow.data.lerp_(fast.data, 0.5)
        numbers += (value.clone() for value in average.state_dict().values())
    if does("validate"):
        with torch.inference_mode():
            numbers.append((average or model).eval()(torch.ones(ROWS, WIDTH, device=DEVICE)).clone())
        model.train()
        world.terms.clear()


def outcome(root, script):
    try:
        return train(root, **script)
    except RuntimeError as error:
        # PyTorch refuses some of these scripts by itself. Any other error ends the test.
        if not any(words in str(error) for words in ("inplace", "nference", "not implemented")):
            raise
        return torch.zeros(0), "refused by PyTorch"


def main():
    torch.set_num_threads(1)
    torch.optim.SGD([torch.ones(1, device=DEVICE)], 0.1)  # its imports
    counts, differing = collections.Counter(), []
    for seed in [*range(int(sys.argv[2]), int(sys.argv[2]) + int(sys.argv[3])), *map(int, sys.argv[4:])]:
        script, fixes, may_round = draw_case(seed)
        expected, expected_facts = outcome(f"Plain{seed}", script)
        gc.collect()
        gc.freeze()  # a plan that is applied late looks through every object
        plan = [Fix.of(kind, target.replace("ROOT", f"Planned{seed}"), options) for kind, target, options in fixes]
        with Runtime(plan) as runtime, contextlib.redirect_stderr(io.StringIO()):
            try:
                actual, facts = outcome(f"Planned{seed}", script)
            except Exception:
                print("SEED", seed, script, [fix[:2] for fix in fixes])
                raise
        counts.update({f"{event.fix} {event.event}" for event in runtime.events.log})
        counts["refused by PyTorch"] += not len(expected)
        tolerance = 2e-4 if may_round else 0
        if not len(expected):
            continue  # there is no training to be equal to
        if facts != expected_facts or not torch.allclose(actual, expected, tolerance, tolerance, equal_nan=True):
            differing.append(seed)
            print("SEED", seed, facts == expected_facts, script, [fix[:2] for fix in fixes])
    gc.unfreeze()
    print("RESULTS", json.dumps({"differing": differing, "counts": counts}))


main()
