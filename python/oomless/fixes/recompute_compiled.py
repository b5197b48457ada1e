"""Has torch.compile keep only a share of what its graphs would save for backward, and recompute the rest.

The compiler does that inside its graphs, so no Python runs again and random draws repeat. It fuses other operators
then, which can change the rounding.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import TYPE_CHECKING, Callable, Iterable

from oomless.runtime.plan import Fix
from oomless.runtime.runtime import Runtime

if TYPE_CHECKING:
    from torch.fx import Graph, Node

    Cut = tuple[list[Node], Iterable[Node]]  # what is saved, and what the budget may give up


def _latest_first(solve: Callable[..., Cut], graph: Graph, *args: object, **kwargs: object) -> Cut:
    """Older PyTorch breaks ties between equal tensors by their addresses, so a run could need more than its trial.

    Late tensors are the ones to keep, as backward frees them before it recomputes the others.
    """
    saved, banned = solve(graph, *args, **kwargs)
    return saved, [node for node in reversed(graph.nodes) if node in banned] if type(banned) is set else banned


def install(runtime: Runtime, fix: Fix) -> None:
    def configure(config: ModuleType) -> None:
        before = getattr(config, "activation_memory_budget", None)
        if before is None:
            return runtime.events.gave_way(fix, fix.target, "supported")
        set_budget = functools.partial(setattr, config, "activation_memory_budget")
        set_budget(min(before, float(fix.number("budget"))))
        runtime.on_close(functools.partial(set_budget, before))

    def settle_ties(partitioners: ModuleType) -> None:
        if hasattr(partitioners, "solve_min_cut"):
            runtime.around(partitioners, "solve_min_cut", _latest_first)

    runtime.when_imported("torch._functorch.config", configure)
    runtime.when_imported("torch._functorch.partitioners", settle_ties)
    runtime.when_imported("torch._inductor.compile_fx", lambda _: runtime.events.acted(fix, fix.target))
