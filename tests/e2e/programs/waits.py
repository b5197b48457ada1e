"""Trains under each fix that offloads: as it is, and then once without each wait of residency/transfers.py.

Each round runs this file's code under another name, which is how the race check's report tells the rounds apart.
"""

import ast
import gc
import inspect
from pathlib import Path

import torch
from oomless.residency import transfers
from oomless.runtime.plan import Fix
from oomless.runtime.runtime import Runtime
from torch import nn

WAITS = {"wait", "wait_event", "wait_stream", "record_stream", "synchronize"}


def train(name):
    def blocks():
        return nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(4)))

    plan = [
        Fix.of("offload_module", f"{name}.0", {"block_bytes": 300_000, "min_bytes": 1}),
        Fix.of("offload_module", f"{name}.1", {"block_bytes": 300_000, "min_bytes": 1, "all_parameters": True}),
        Fix.of("offload_activations", f"{name}.2", {"window": 1 << 20, "min_bytes": 1}),
        Fix.of("recompute", f"{name}.3"),
        Fix.of("offload_optimizer", "*", {"group_bytes": 300_000}),
    ]
    with Runtime(plan) as runtime:
        model = type(name, (nn.Sequential,), {})(blocks().requires_grad_(False), blocks(), blocks(), blocks()).cuda()
        optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad])
        for _ in range(3):
            model(torch.ones(512, 256, device="cuda", requires_grad=True)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert {event.fix for event in runtime.events.log if event.event == "acted"} == {fix.id for fix in plan}


def copy_as_rarer_scripts_need():
    with Runtime([]) as runtime:
        service, device = runtime.service(transfers.Transfers), torch.device("cuda", 0)
        on_host = service.pinned(1 << 20)

        # A prefetch that is never used.
        service.upload(on_host, device)
        torch.zeros_like(on_host, device=device)

        # The script uses it on another stream than the one that prefetched it.
        upload = service.upload(on_host, device)
        with torch.cuda.stream(torch.cuda.Stream()):
            upload.result().sum()
        on_card = torch.zeros_like(on_host, device=device)

        # It is wanted back before it has left.
        download = service.download(on_card.untyped_storage(), on_host)
        service.upload(on_host, device, download.done).result().sum()
        download.finish()

        # It moves for good, and the script goes on on another stream.
        weight, other = torch.ones(1 << 18).cuda(), torch.cuda.Stream()
        for move in (service.move_to_host, service.restore):
            move(weight)
            with torch.cuda.stream(other):
                weight.add_(1)
            other.synchronize()


def is_wait(node):
    return isinstance(node, ast.Expr) and getattr(getattr(node.value, "func", None), "attr", "") in WAITS


def leave_out(line):
    """Gives the module's functions the code that they would have without the wait on that line."""
    tree = ast.parse(inspect.getsource(transfers))
    for node in ast.walk(tree):
        if is_wait(node) and node.lineno == line:
            node.value = ast.copy_location(ast.Constant(None), node.value)
    changed = {"__name__": transfers.__name__}
    exec(compile(tree, transfers.__file__, "exec"), changed)

    def replace(old, new):
        for name, member in old.items():
            if getattr(member, "__module__", None) != transfers.__name__:
                continue
            if inspect.isclass(member):
                replace(vars(member), vars(new[name]))
            elif inspect.isfunction(member):
                inspect.unwrap(member).__code__ = inspect.unwrap(new[name]).__code__

    replace(vars(transfers), changed)


if __name__ == "__main__":
    torch.optim.AdamW([torch.zeros(1, device="cuda")])
    gc.freeze()  # a plan that is applied late looks through every object
    for line in (0, *(node.lineno for node in ast.walk(ast.parse(inspect.getsource(transfers))) if is_wait(node))):
        leave_out(line)
        name = f"without_line_{line}" if line else "whole"
        code = {"__name__": name}
        exec(compile(Path(__file__).read_text(), str(Path(name + ".py").absolute()), "exec"), code)
        code["train"](name)
        code["copy_as_rarer_scripts_need"]()
        gc.collect()
        torch.cuda.synchronize()
        print("ROUND", name)
