"""Optimizers of the script's own step on weights, gradients and state that are all in host memory."""

import ctypes
import warnings
from unittest import mock

import cases
import numpy as np
import torch
from comparing import fix, same
from oomless.residency import staging
from oomless.residency.transfers import Transfers
from torch import nn
from transformers.optimization import Adafactor

STREAM = (
    fix("offload_module", "Root", all_parameters=True, gradients=True, read_only=True, min_bytes=1, block_bytes=1),
    fix("offload_optimizer"),
)


def compare(make_optimizer):
    def train(root):
        torch.empty(2**20, device="cuda")  # a plan stages only in room that the card has had
        model = root(**{str(index): nn.Linear(8, 8) for index in range(6)}).cuda()
        optimizer = make_optimizer(model.parameters())

        @torch.enable_grad()
        def closure():
            optimizer.zero_grad()
            loss = model(torch.randn(4, 8).cuda()).square().mean()
            loss.backward()
            return loss

        losses = [optimizer.step(closure) for _ in range(5)]
        return losses, model.state_dict(), list(optimizer.state_dict()["state"].values())

    assert same(train, *STREAM).gave_way == {}


def doing(update):
    class Own(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})

        def step(self, closure):
            loss = closure()
            with torch.no_grad():
                for parameter in self.param_groups[0]["params"]:
                    state = self.state[parameter]
                    if not state:
                        state["sum"] = torch.zeros_like(parameter)
                    state["sum"].mul_(0.5).add_(parameter.grad)
                    update(parameter, state, closure)
            return loss

    return Own


def case_adafactor():
    compare(lambda parameters: Adafactor(parameters, beta1=0.9))


def uploads_in_a_step(update, clips=False):
    """The tensors in each batch, for 12 parameters with their gradients and state."""
    batches, upload_all = [], Transfers.upload_all

    def counting(transfers, sources, card):
        batches.append(len(sources))
        return upload_all(transfers, sources, card)

    class Counted(doing(update)):
        def step(self, closure):
            batches.clear()
            with mock.patch.object(Transfers, "upload_all", counting):
                super().step(lambda: None)

    def train(root):
        torch.empty(2**20, device="cuda")
        model = root(**{str(index): nn.Linear(8, 8) for index in range(6)}).cuda()
        optimizer = Counted(model.parameters())
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.randn(4, 8).cuda()).square().mean().backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step(None)
        return model.state_dict()

    same(train, *STREAM)
    return batches


def descend(parameter, state, _):
    parameter.sub_(state["sum"], alpha=0.1)


def case_new_gradients_are_prefetched_with_the_weights_and_the_state():
    assert uploads_in_a_step(descend) == [1, 35]


def case_gradients_that_are_still_to_be_clipped_are_uploaded_once():
    assert sum(uploads_in_a_step(descend, clips=True)) == 36


def case_a_step_that_keeps_cancelling_its_prefetches_gets_fewer():
    def update(parameter, state, _):
        with torch.profiler.record_function("update"):
            descend(parameter, state, _)

    with mock.patch.object(staging, "_LARGEST_WINDOW", 4096):
        uploads = sum(uploads_in_a_step(update))
    assert uploads < 4 * 36, uploads


def case_lbfgs():
    compare(lambda parameters: torch.optim.LBFGS(parameters, max_iter=3))


def case_through_views():
    def update(parameter, state, _):
        parameter.data.view(-1).mul_(0.9).sub_(state["sum"].flatten(), alpha=0.1)

    compare(doing(update))


def case_through_a_view_that_is_kept():
    def update(parameter, state, _):
        parameter.mul_(0.9)
        state.setdefault("view", parameter.detach()).sub_(state["sum"], alpha=0.1)

    compare(doing(update))


def case_while_the_next_parameter_is_written_in_host_memory():
    class Mixing(doing(None)):
        def step(self, closure):
            loss, parameters = closure(), self.param_groups[0]["params"]
            with torch.no_grad():
                for parameter in parameters:
                    parameter.sub_(parameter.grad, alpha=0.1)
                    torch._foreach_mul_(parameters, 0.99)  # too many to stage
            return loss

    compare(Mixing)


def case_by_assigning_data():
    def update(parameter, state, _):
        parameter.data = parameter.mul_(0.9) - 0.1 * state["sum"]

    compare(doing(update))


def case_state_that_is_dropped_on_its_way_back():
    class Restarting(doing(None)):
        def step(self, closure):
            loss = closure()
            with torch.no_grad():
                for parameter in self.param_groups[0]["params"]:
                    self.state[parameter].setdefault("sum", torch.zeros_like(parameter)).add_(parameter.grad)
                    parameter.sub_(self.state[parameter]["sum"], alpha=0.1)
                for parameter in self.param_groups[0]["params"]:
                    del self.state[parameter]
                    self.state[parameter]["sum"] = parameter * 0.5
            return loss

    compare(Restarting)


def case_with_a_pass_in_the_middle():
    def update(parameter, state, closure):
        parameter.sub_(state["sum"], alpha=0.1)
        closure()

    compare(doing(update))


def case_through_an_address_that_was_taken_earlier():
    def update(parameter, state, _):
        parameter.mul_(0.9)
        address = parameter.data_ptr()
        parameter.sub_(state["sum"], alpha=0.1)
        torch.cuda.synchronize()  # the virtual GPU's memory is the host's, so ctypes can play a kernel
        np.ctypeslib.as_array((ctypes.c_float * parameter.numel()).from_address(address))[:] *= 0.9

    compare(doing(update))


def case_on_another_stream():
    side = torch.cuda.Stream()

    def update(parameter, state, _):
        parameter.mul_(0.9)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            parameter.sub_(state["sum"], alpha=0.1)
        torch.cuda.current_stream().wait_stream(side)

    compare(doing(update))


def case_in_compiled_code():
    compiled = torch.compile(lambda weight, total: weight.sub_(total, alpha=0.1), backend="eager")
    compare(doing(lambda parameter, state, _: compiled(parameter.mul_(0.9), state["sum"])))


warnings.simplefilter("ignore")
cases.run(globals())
