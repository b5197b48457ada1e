"""Unusual weights, and unusual things to do to a model, while everything streams through the card."""

import contextlib
import copy
import pickle
import warnings

import cases
import torch
from comparing import fix, same
from torch import nn
from torch.nn.utils import prune
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

WIDTH = 8


class Wrapped(nn.Module):
    def __init__(self, inner, call=lambda inner, x: inner(x)):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def backward(model, loss):
    loss.backward()


def trains_alike(middle=linear, between=lambda model: None, differentiate=backward):
    def train(root):
        model = root(first=linear(), middle=middle(), last=linear()).cuda()
        model(torch.ones(6, WIDTH, device="cuda"))
        optimizer, seen = torch.optim.AdamW(model.parameters(), 0.01), []
        for step in range(4):
            for _ in range(2):
                differentiate(model, model(torch.randn(6, WIDTH, device="cuda")).square().mean())
            seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
            optimizer.zero_grad()
            if step in (1, 2):
                seen.append(between(model))
        return [seen, [value for value in model.state_dict().values() if type(value) is torch.Tensor]]

    streamed = {"all_parameters": True, "gradients": True, "read_only": True, "min_bytes": 1}
    for block_bytes, more in ((1, []), (4096, [fix("recompute", "Root.middle")])):
        weights = fix("offload_module", "Root", block_bytes=block_bytes, from_start=not more, **streamed)
        assert "offload_module" in same(train, weights, fix("offload_optimizer", group_bytes=300), *more).acted


def looked_up(inner, x):
    return x + inner(x.detach().argmax(-1))


def case_an_embedding_that_renormalises_itself():
    trains_alike(lambda: Wrapped(nn.Embedding(WIDTH, WIDTH, max_norm=0.5), looked_up))


def case_weights_with_channels_last():
    def convolution():
        inner = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
        return Wrapped(inner, lambda inner, x: inner(x.view(-1, 2, 2, 2)).flatten(1))

    trains_alike(convolution)


def case_a_transposed_weight():
    def transposed():
        layer = linear()
        layer.weight = nn.Parameter(layer.weight.detach().t())
        return layer

    trains_alike(transposed)


def case_complex_weights():
    trains_alike(lambda: Wrapped(nn.Linear(WIDTH, WIDTH, dtype=torch.cfloat), lambda inner, x: inner(x + 0j).abs()))


def case_weights_of_two_types():
    trains_alike(lambda: Wrapped(linear().bfloat16(), lambda inner, x: inner(x.bfloat16()).float()))


def case_a_recurrent_layer():
    trains_alike(lambda: Wrapped(nn.LSTM(WIDTH, WIDTH), lambda inner, x: inner(x)[0]))


def case_attention_that_reads_the_weights_of_its_part():
    trains_alike(lambda: nn.TransformerEncoderLayer(WIDTH, 2, WIDTH))


def case_parametrised_weights():
    for parametrise in (
        nn.utils.weight_norm,
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.orthogonal,
    ):
        trains_alike(lambda: parametrise(linear()))  # noqa: B023


def case_a_lazy_layer():
    trains_alike(lambda: nn.LazyLinear(WIDTH))


def case_reentrant_checkpointing_of_a_layer_that_is_used_twice():
    def twice(inner, x):
        return checkpoint(inner, checkpoint(inner, x, use_reentrant=True).tanh(), use_reentrant=True)

    trains_alike(lambda: Wrapped(linear(), twice))


def case_a_functional_call():
    def with_other_weights(inner, x):
        return torch.func.functional_call(inner, {name: 2 * one for name, one in inner.named_parameters()}, x)

    trains_alike(lambda: Wrapped(linear(), with_other_weights))


def case_backward_hooks():
    def hooked():
        layer = linear()
        layer.register_full_backward_hook(lambda layer, inputs, outputs: (inputs[0] * layer.weight.mean(),))
        layer.weight.register_hook(lambda gradient: gradient * 2)
        return layer

    trains_alike(hooked)


def case_gradients_that_the_script_takes_and_assigns():
    def differentiate(model, loss):
        weights = list(model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights)):
            weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)

    trains_alike(differentiate=differentiate)


def case_gradients_with_a_graph_or_for_some_weights():
    trains_alike(differentiate=lambda model, loss: loss.backward(create_graph=True))
    trains_alike(differentiate=lambda model, loss: loss.backward(inputs=list(model.middle.parameters())))


def case_a_sharpness_aware_second_pass():
    def differentiate(model, loss):
        loss.backward()
        moves = [0.1 * weight.grad for weight in model.parameters()]
        with torch.no_grad():
            torch._foreach_add_(list(model.parameters()), moves)
        model(torch.ones(6, WIDTH, device="cuda")).sum().backward()
        with torch.no_grad():
            torch._foreach_sub_(list(model.parameters()), moves)

    trains_alike(differentiate=differentiate)


def case_passes_that_fail_and_are_caught():
    def fail(*_):
        raise torch.cuda.OutOfMemoryError

    def between(model):
        for register in (model.middle.register_forward_hook, model.middle.register_full_backward_hook):
            with register(fail), contextlib.suppress(torch.cuda.OutOfMemoryError):
                model(torch.ones(6, WIDTH, device="cuda")).sum().backward()

    trains_alike(between=between)


def case_the_model_is_copied_and_pickled():
    trains_alike(
        between=lambda model: [copy.deepcopy(model).state_dict(), pickle.loads(pickle.dumps(model.last)).weight]
    )


def case_the_model_changes_its_type_and_back():
    trains_alike(between=lambda model: model.half().float().state_dict()["last.weight"].clone())


def case_weights_are_loaded_by_assigning():
    def between(model):
        model.load_state_dict({name: value * 0.9 for name, value in model.state_dict().items()}, assign=True)

    trains_alike(between=between)


def case_a_weight_that_wraps_others_as_a_quantised_one_does():
    def wrapping():
        layer = nn.Linear(WIDTH, WIDTH, bias=False)
        halves = torch.randn(WIDTH, WIDTH), torch.randn(WIDTH, WIDTH)
        layer.weight = nn.Parameter(TwoTensor(*halves), requires_grad=False)
        return Wrapped(layer, lambda inner, x: x @ inner.weight.a @ inner.weight.b)

    def between(model):
        return model.cpu().cuda().middle.inner.weight.b.clone()

    trains_alike(wrapping, between)


def case_weights_become_views_of_one_vector():
    def between(model):
        nn.utils.vector_to_parameters(
            0.9 * nn.utils.parameters_to_vector(model.parameters()).detach(), model.parameters()
        )

    trains_alike(between=between)


def case_a_layer_is_pruned_late():
    trains_alike(between=lambda model: prune.l1_unstructured(model.middle, "weight", 0.25).weight_mask.clone())


def case_a_layer_is_frozen_and_thawed():
    trains_alike(between=lambda model: model.middle.requires_grad_(not model.middle.weight.requires_grad).bias.clone())


warnings.simplefilter("ignore")
torch.set_num_threads(1)
cases.run(globals())
