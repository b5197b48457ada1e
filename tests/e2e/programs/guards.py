"""Scripts that break what a fix assumes, in one process with two cards. Each must train as it does without a plan."""

import copy
import ctypes
import gc
import io
import os
import resource
import warnings
from unittest import mock

import cases
import numpy as np
import torch
from comparing import fix, same, steps
from oomless.runtime.events import PlanError
from oomless.runtime.plan import Fix
from oomless.runtime.runtime import Runtime
from torch import nn

WIDTH = 8
RECOMPUTE = fix("recompute", "Root.blocks.{0..1}")
SLICE = fix("slice_call", "Root.field", ranks={"0": 2}, inputs={"0": 0}, outputs={"0": 0}, elements=2 * WIDTH)
OFFLOAD_STATE = fix("offload_optimizer", group_bytes=1)


class Block(nn.Module):
    def __init__(self, effect=lambda x: x):
        super().__init__()
        self.up, self.down, self.effect = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH), effect

    def forward(self, x):
        return x + self.down(self.effect(self.up(x).tanh()))


def blocks(**options):
    return nn.Sequential(Block(**options), Block(**options))


def batch(device="cuda"):
    return torch.randn(6, WIDTH).to(device)


def plain_training(model, device="cuda"):
    return steps(model, torch.optim.AdamW(model.parameters(), 0.01), lambda _: model(batch(device)).square().mean())


def case_a_setting_that_changes_before_backward():
    class Adapter(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.low, self.strength = nn.Linear(layer.in_features, layer.out_features), 0
            self.original, layer.forward = layer.forward, self.forward

        def forward(self, x):
            return self.original(x) + self.low(x) * self.strength

    def train(root):
        model = root(blocks=blocks()).cuda().requires_grad_(False)
        adapters = nn.ModuleList(Adapter(block.up) for block in model.blocks).cuda()

        def loss_of(_):
            for strength in (1, 0):
                for adapter in adapters:
                    adapter.strength = strength
                if strength:
                    loss = model(batch()).square().mean()
            return loss

        return steps(adapters, torch.optim.AdamW(adapters.parameters(), 0.01), loss_of)

    assert same(train, RECOMPUTE).acted == {"recompute"}


def case_an_operator_that_is_defined_during_training_and_writes():
    def clear(x: torch.Tensor) -> None:
        ctypes.memset(x.data_ptr(), 0, x.nbytes)

    def train(root):
        model = root(blocks=blocks()).cuda()
        namespace = type(model).__name__.lower()

        def loss_of(step):
            x = batch()
            loss = model(x).square().mean()
            if step == 1:
                torch.library.custom_op(f"{namespace}::clear_", clear, mutates_args=["x"])
            if step:
                getattr(torch.ops, namespace).clear_(x.data)
            return loss

        return steps(model, torch.optim.AdamW(model.parameters(), 0.01), loss_of)

    assert same(train, RECOMPUTE).acted == {"recompute"}


ON_DISK = fix("offload_optimizer", group_bytes=1, disk=".", min_bytes=1)


def with_state(between_steps):
    def train(root):
        model = root(blocks=blocks()).cuda()
        optimizer, seen = torch.optim.AdamW(model.parameters(), 0.01), []

        def loss_of(step):
            if step > 0:
                between_steps(optimizer, optimizer.state[model.blocks[0].up.weight], seen)
            return model(batch()).square().mean()

        return steps(model, optimizer, loss_of, 5), seen

    return train


def case_state_on_disk_is_saved_from_there():
    def save(optimizer, _state, seen):
        file = io.BytesIO()
        torch.save(optimizer.state_dict(), file)
        file.seek(0)
        seen.append(torch.load(file, map_location="cpu", weights_only=True)["state"])

    outcome = same(with_state(save), ON_DISK)
    assert (outcome.acted, outcome.gave_way) == ({"offload_optimizer"}, {})


def case_state_on_disk_that_the_script_reads_writes_or_keeps():
    for use in (
        lambda _, state, seen: seen.append(state["exp_avg"].norm()),
        lambda _, state, seen: seen.append(state.get("exp_avg")),
        lambda _, state, seen: seen.append(state["exp_avg_sq"][0]),
        lambda _, state, seen: seen.append({**state}),
        lambda _, state, seen: [value.mul_(0.5) for value in state.values()],
        lambda _, state, seen: state.update(exp_avg=state.pop("exp_avg") * 2),
        lambda optimizer, _, seen: seen.append(copy.deepcopy(optimizer.state_dict())["state"]),
        lambda optimizer, _, seen: optimizer.load_state_dict(optimizer.state_dict()),
    ):
        assert "between steps" in same(with_state(use), ON_DISK).gave_way["offload_optimizer"]


def case_a_full_disk_is_named_and_leaves_no_file():
    limits, before = resource.getrlimit(resource.RLIMIT_FSIZE), os.listdir()

    def fill(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))

    try:
        same(with_state(fill), ON_DISK)
    except PlanError as error:
        message = str(error)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot be kept in .: File too large" in message and "--disk" in message and os.listdir() == before


def case_a_backward_that_mixes_rows_where_the_first_rows_get_no_gradient():
    class Centred(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient - gradient.mean(0)

    class Field(nn.Module):
        def forward(self, x):
            return x + Centred.apply(x).relu()

    def train(root):
        model = root(field=Field())
        x = torch.linspace(-1, 1, 6 * WIDTH, device="cuda").view(6, WIDTH).requires_grad_()
        model(x).square().sum().backward()
        return x.grad

    assert "Centred cannot be tested" in same(train, SLICE).gave_way["slice_call"]


def case_a_private_generator():
    def train(root):
        generator = np.random.default_rng(0)
        drop = lambda x: x * torch.from_numpy(generator.random(2 * WIDTH) > 0.5).to(x)  # noqa: E731
        return plain_training(root(blocks=blocks(effect=drop)).cuda()), generator.random()

    assert same(train, RECOMPUTE).acted == {"recompute"}


def case_dropout_on_another_card_than_the_current_one():
    def train(root):
        return plain_training(root(blocks=blocks(effect=nn.Dropout(0.5))).to("cuda:1"), "cuda:1")

    outcome = same(train, RECOMPUTE, OFFLOAD_STATE, fix("offload_activations", "Root", min_bytes=1))
    assert outcome.acted == {"recompute", "offload_optimizer", "offload_activations"}


def case_a_hook_that_is_added_late():
    def train(root):
        model, terms, counts = root(blocks=blocks()).cuda(), [], []

        def loss_of(step):
            for block in model.blocks if step == 1 else ():
                block.up.register_forward_hook(lambda module, inputs, output: terms.append(output.abs().mean()))
            loss = model(batch()).square().mean() + sum(terms)
            counts.append(len(terms))
            terms.clear()
            return loss

        return steps(model, torch.optim.AdamW(model.parameters()), loss_of), counts

    assert same(train, RECOMPUTE).acted == {"recompute"}


def case_a_kernel_outside_the_dispatcher_is_offloaded_instead():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = x.clone()
            np.ctypeslib.as_array((ctypes.c_float * result.numel()).from_address(result.data_ptr()))[:] *= 2
            return result

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    def train(root):
        model = root(blocks=blocks(effect=Doubled.apply)).cuda()
        wide = lambda _: model(torch.randn(2**14, WIDTH, device="cuda")).square().mean()  # noqa: E731
        return steps(model, torch.optim.SGD(model.parameters(), 0.1), wide, 2)

    outcome = same(train, RECOMPUTE)
    assert "offloaded instead" in outcome.gave_way["recompute"]
    assert outcome.said.count("gave way") == 1 and "guards.py:" in outcome.said


def case_the_hook_of_a_sliced_module_sees_the_whole():
    def train(root):
        model, seen = root(field=Block()).cuda(), []
        model.field.register_forward_hook(lambda module, inputs, output: seen.append(output))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return steps(model, optimizer, lambda _: model(batch()).square().mean() + seen[-1].abs().mean()), seen

    assert same(train, SLICE, tolerance=1e-5).acted == {"slice_call"}


def with_offloaded_slices(use):
    def train(root):
        model = root(first=nn.Linear(WIDTH, WIDTH), field=Block()).cuda()

        def loss_of(_):
            hidden = model.first(batch())
            return use(hidden, model.field(hidden))

        return steps(model, torch.optim.SGD(model.parameters(), 0.1), loss_of)

    return same(train, (*SLICE[:2], {**SLICE[2], "elements": 4 * WIDTH, "offload": True}), tolerance=1e-5)


def case_offloaded_slices_under_a_gradient_penalty():
    def penalty(hidden, result):
        (gradient,) = torch.autograd.grad(result.square().mean(), hidden, create_graph=True)
        return result.mean() + gradient.square().sum()

    assert with_offloaded_slices(penalty).acted == {"slice_call"}


def case_offloaded_slices_in_two_backward_passes():
    def twice(_, result):
        result[:2].sum().backward(retain_graph=True)
        return result.square().mean()

    assert with_offloaded_slices(twice).acted == {"slice_call"}


def case_offloaded_slices_stop_at_a_write_that_only_the_original_would_see():
    def overwrite(hidden, result):
        hidden.data.mul_(0.5)
        return result.square().mean()

    try:
        with_offloaded_slices(overwrite)
    except PlanError as error:
        message = str(error)
    assert "slice_call" in message and "written through `.data`" in message


def case_no_depth_of_calls_makes_python_map_memory_for_each():
    def at_depth(depth, call):
        return at_depth(depth - 1, call) if depth else call()

    with Runtime([Fix.of("offload_module", "Deep", {"min_bytes": 1})]), torch.no_grad():
        model = type("Deep", (nn.Sequential,), {})(*(nn.Identity() for _ in range(500))).cuda()
        x, faults = model(batch()), []
        for depth in range(200):  # so the end of a chunk of frames falls on every frame of a module's call
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
            at_depth(depth, lambda: model(x))
            faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
    assert sorted(faults)[-3] < 250, faults


def case_a_module_that_counts_its_calls_is_not_sliced():
    class Counting(Block):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) / self.calls

    def train(root):
        model = root(field=Counting()).cuda()
        return plain_training(model), model.field.calls

    assert "an attribute of Counting" in same(train, SLICE).gave_way["slice_call"]


def case_state_that_is_grown_between_steps():
    def train(root):
        optimizer = torch.optim.Adam([{"params": [nn.Parameter(batch())]} for _ in range(3)], 0.1)
        for _ in range(3):
            sum(group["params"][0].square().mean() for group in optimizer.param_groups).backward()
            optimizer.step()
            for group in optimizer.param_groups:
                old = group["params"].pop()
                state = optimizer.state.pop(old)
                for key in ("exp_avg", "exp_avg_sq"):
                    state[key] = torch.cat([state[key], torch.zeros_like(old[:2])])
                group["params"].append(nn.Parameter(torch.cat([old.detach(), old.detach()[:2]])))
                optimizer.state[group["params"][0]] = state
        return [group["params"] for group in optimizer.param_groups], optimizer.state_dict()["state"]

    assert same(train, OFFLOAD_STATE).acted == {"offload_optimizer"}


def case_settings_by_the_position_of_a_parameter():
    class ByPosition(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for position, parameter in enumerate(self.param_groups[0]["params"]):
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                parameter.sub_(momentum.add_(parameter.grad), alpha=0.1 / (1 + position))

    def train(root):
        model = root(blocks=blocks()).cuda()
        return steps(model, ByPosition(model.parameters(), 0.1), lambda _: model(batch()).square().mean())

    assert same(train, OFFLOAD_STATE).acted == {"offload_optimizer"}
    assert "ByPosition" in same(train, fix("group_optimizer", group_bytes=1)).gave_way["group_optimizer"]


def _with_an_average(use):
    def train(root):
        model = root(blocks=nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))).cuda()
        average = copy.deepcopy(model).requires_grad_(False)
        plain_training(model)
        with torch.no_grad():
            torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)
        file = io.BytesIO()
        result = use(model, average, file)
        file.seek(0)
        return result(file)

    assert same(train, fix("offload_module", "Root#2", min_bytes=1)).acted == {"offload_module"}


def case_offloaded_weights_are_saved_through_another_model():
    def save(model, average, file):
        for name, parameter in model.named_parameters():
            parameter.data = average.state_dict()[name]
        torch.save(model.state_dict(), file)
        return torch.load

    _with_an_average(save)


def case_offloaded_weights_are_traced():
    def save(model, average, file):
        if hasattr(torch.jit, "trace"):
            torch.jit.save(torch.jit.trace(average, batch()), file)
            return lambda file: dict(torch.jit.load(file).state_dict())
        return lambda _: average(batch())

    _with_an_average(save)


def case_offloaded_weights_are_exported():
    def save(model, average, file):
        program = torch.export.export(average, (batch(),))
        return lambda _: dict(program.state_dict)

    _with_an_average(save)


def case_offloaded_weights_are_read_by_their_address():
    def read(model, average, file):
        weight = average.blocks[0].weight
        torch.cuda.synchronize()
        return lambda _: list((ctypes.c_float * weight.numel()).from_address(weight.data_ptr()))

    _with_an_average(read)


def case_an_autocast_weight_that_is_used_twice():
    def train(root):
        model = root(blocks=blocks()).cuda()

        def loss_of(_):
            with torch.autocast("cuda", torch.bfloat16):
                return model(model(batch())).float().square().mean()

        return steps(model, torch.optim.SGD(model.parameters(), 0.1), loss_of)

    assert same(train, fix("autocast_cache_off")).acted == {"autocast_cache_off"}
    assert same(train, fix("autocast_cache_off"), RECOMPUTE).acted == {"autocast_cache_off", "recompute"}


def case_data_parallel():
    """NCCL between the cards of one process computes nothing on the virtual GPU, so PyTorch's own copies stand in."""

    def train(root):
        model = root(frozen=Block().requires_grad_(False), blocks=blocks()).cuda()
        return plain_training(nn.DataParallel(model))

    def broadcast(tensors, devices):
        return [[tensor.to(device, copy=True) for tensor in tensors] for device in devices]

    without_nccl = mock.patch("torch.cuda.nccl.is_available", lambda _: False)
    with without_nccl, mock.patch("torch.nn.parallel.comm.broadcast_coalesced", broadcast):
        outcome = same(train, RECOMPUTE, fix("offload_module", "Root.frozen", min_bytes=1))
    assert "DataParallel" in outcome.gave_way["recompute"] and "offload_module" in outcome.acted


def case_forked_workers_call_modules():
    class Data(torch.utils.data.Dataset):
        transform = nn.Identity()

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return self.transform(torch.full((WIDTH,), index / 6))

    def train(root):
        model = root(frozen=Block().requires_grad_(False), blocks=blocks()).cuda()
        loader = torch.utils.data.DataLoader(Data(), 6, num_workers=1, multiprocessing_context="fork")
        optimizer = torch.optim.AdamW(model.parameters())
        return steps(model, optimizer, lambda _: model(next(iter(loader)).cuda()).square().mean(), 2)

    outcome = same(train, RECOMPUTE, OFFLOAD_STATE, fix("offload_module", "Root.frozen", min_bytes=1))
    assert outcome.acted == {"recompute", "offload_optimizer", "offload_module"}


def case_a_target_inside_a_compiled_model():
    def train(root):
        return plain_training(torch.compile(root(blocks=blocks()).cuda(), backend="aot_eager"))

    assert "torch.compile" in same(train, RECOMPUTE).gave_way["recompute"]


def case_a_closed_runtime_leaves_pytorch_as_it_was():
    owners = torch, torch.Tensor, nn.Module, torch.optim.Optimizer, torch.autograd, torch.UntypedStorage
    plan = [RECOMPUTE, OFFLOAD_STATE, fix("autocast_cache_off"), fix("gradients_in_buckets"), fix("load_to_host")]
    Runtime([Fix.of(*one) for one in plan]).close()  # names stay for the life of the process
    before = [dict(vars(owner)) for owner in owners]
    with Runtime([Fix.of(*one) for one in plan]):
        assert [dict(vars(owner)) for owner in owners] != before
    assert [dict(vars(owner)) for owner in owners] == before


warnings.simplefilter("ignore")
torch.set_num_threads(1)
cases.run(globals())
gc.unfreeze()
