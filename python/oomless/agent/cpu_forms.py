"""CPU stand-ins for CUDA operators that have no CPU kernel, or one with other rules.

A form takes the operator's own arguments, as CPU tensors. What it returns is copied into the CUDA kernel's outputs by
position; None or a missing position leaves that output alone. Forms run below autograd.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

import torch

aten = torch.ops.aten
Form = Callable[..., Any]

# By the overload's full name, as operator.name() gives it: "aten::mm" is not "aten::mm.out".
FORMS: dict[str, Form] = {}


def _form(*names: str) -> Callable[[Form], Form]:
    def register(function: Form) -> Form:
        FORMS.update({f"aten::{name}": function for name in names})
        return function

    return register


def _wide(value: Any) -> Any:
    """CUDA kernels compute half-precision inputs in float32."""
    if isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16):
        return value.float()
    return value


def _widened(operator: Any) -> Form:
    return lambda *args, **kwargs: operator(*map(_wide, args), **kwargs)


# Fused attention. Backward recomputes the weights, so the log-sum-exp output is free to carry the dropout seed.


class _Attention:
    def __init__(self, query: Any, key: Any, value: Any, bias: Any, causal: bool, scale: float | None) -> None:
        self.group = query.shape[1] // max(key.shape[1], 1)
        self.query = _wide(query)
        self.key, self.value = (_wide(shared).repeat_interleave(self.group, 1) for shared in (key, value))
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale
        scores = self.query @ self.key.mT * self.scale
        if bias is not None:
            scores = scores + bias
        if causal:
            scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
        self.weights = scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)

    def _kept(self, dropout: float, seed: Any) -> Any:
        if not dropout:
            return 1
        generator = torch.Generator().manual_seed(int(seed.flatten()[0]))
        draws = torch.empty_like(self.weights, memory_format=torch.contiguous_format).uniform_(generator=generator)
        return (draws >= dropout) * (1 / (1 - dropout) if dropout < 1 else 0.0)

    def forward(self, dropout: float) -> tuple[Any, Any]:
        seed = self.weights.new_empty((), dtype=torch.float32).random_(2**24) if dropout else None
        return (self.weights * self._kept(dropout, seed)) @ self.value, seed

    def backward(self, grad: Any, dropout: float, seed: Any) -> tuple[Any, ...]:
        grad, kept = _wide(grad), self._kept(dropout, seed)
        of_weights = grad @ self.value.mT * kept
        of_scores = self.weights * (of_weights - (of_weights * self.weights).sum(-1, keepdim=True))
        of_key, of_value = of_scores.mT @ self.query * self.scale, (self.weights * kept).mT @ grad
        shared = (per_head.unflatten(1, (-1, self.group)).sum(2) for per_head in (of_key, of_value))
        return (of_scores @ self.key * self.scale, *shared, of_scores)


@_form("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def _biased_attention(
    q: Any, k: Any, v: Any, bias: Any, _lse: bool, dropout: float = 0, causal: bool = False, *_: Any, scale: Any = None
) -> Any:
    return _Attention(q, k, v, bias, causal, scale).forward(dropout)


@_form("_scaled_dot_product_flash_attention")
def _flash_attention(
    q: Any, k: Any, v: Any, dropout: float = 0, causal: bool = False, *_: Any, scale: Any = None
) -> Any:
    return _Attention(q, k, v, None, causal, scale).forward(dropout)


def _attention_backward(name: str, gradients: int) -> None:
    """The three kinds take the same arguments in different orders."""

    def form(*args: Any, **kwargs: Any) -> Any:
        names = (argument.name for argument in getattr(aten, name).default._schema.arguments)
        given = {**dict(zip(names, args)), **kwargs}
        grad, q, k, v = args[:4]
        attention = _Attention(q, k, v, given.get("attn_bias"), given.get("is_causal", False), given.get("scale"))
        return attention.backward(grad, given["dropout_p"], given["logsumexp"])[:gradients]

    _form(name)(form)


_attention_backward("_scaled_dot_product_efficient_attention_backward", 4)
_attention_backward("_scaled_dot_product_flash_attention_backward", 3)
_attention_backward("_scaled_dot_product_cudnn_attention_backward", 3)


# Operators that the CPU lacks in half precision on some versions, or wants in one type throughout.

for _name in (
    "native_layer_norm",
    "native_layer_norm_backward",
    "native_group_norm",
    "native_group_norm_backward",
    "native_batch_norm_backward",
    "convolution",
    "convolution_backward",
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
):
    FORMS[f"aten::{_name}"] = _widened(getattr(aten, _name).default)


def _softmax(operator: Any, x: Any, dim: int, _half_to_float: bool) -> Any:
    return operator(_wide(x), dim, False)


def _softmax_backward(operator: Any, grad: Any, output: Any, dim: int, _input_dtype: Any) -> Any:
    return operator(_wide(grad), _wide(output), dim, _wide(grad).dtype)


for _name in ("_softmax", "_log_softmax"):
    FORMS[f"aten::{_name}"] = functools.partial(_softmax, getattr(aten, _name).default)
    FORMS[f"aten::{_name}_backward_data"] = functools.partial(
        _softmax_backward, getattr(aten, f"{_name}_backward_data").default
    )


@_form("_fused_rms_norm")
def _rms_norm(x: Any, shape: Any, weight: Any, eps: float | None) -> Any:
    x = _wide(x)
    mean_square = x.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    inverse = (mean_square + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return x * inverse * (1 if weight is None else weight), inverse


@_form("_fused_rms_norm_backward")
def _rms_norm_backward(grad: Any, x: Any, shape: Any, inverse: Any, weight: Any, _wanted: Any) -> Any:
    grad, normal = _wide(grad), _wide(x) * inverse
    weighted = grad * (1 if weight is None else weight)
    along = (weighted * normal).mean(tuple(range(-len(shape), 0)), keepdim=True)
    return inverse * (weighted - normal * along), (grad * normal).sum_to_size(shape)


# Batch norm. In evaluation the saved statistics are empty.


@_form("cudnn_batch_norm", "native_batch_norm")
def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *factors: float) -> Any:
    running = _wide(mean), _wide(variance)
    results = aten.native_batch_norm(_wide(x), _wide(weight), _wide(bias), *running, training, *factors)
    if not training:
        return results[0], None, None
    for kept, updated in zip((mean, variance), running):
        if kept is not updated:
            kept.copy_(updated)
    return results


@_form("cudnn_batch_norm_backward")
def _batch_norm_backward(x: Any, grad: Any, weight: Any, *rest: Any) -> Any:
    *statistics, eps, _reserve = rest
    return aten.native_batch_norm_backward(_wide(grad), _wide(x), weight, *statistics, True, eps, [True] * 3)


def _per_channel(values: Any, x: Any) -> Any:
    return _wide(values).reshape(1, -1, *[1] * (x.dim() - 2))


def _across_channels(x: Any) -> list[int]:
    return [0, *range(2, x.dim())]


@_form("batch_norm_stats")
def _statistics(x: Any, eps: float) -> Any:
    variance, mean = torch.var_mean(_wide(x), _across_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


@_form("batch_norm_gather_stats_with_counts")
def _gather_statistics(
    _x: Any, means: Any, inverses: Any, kept_mean: Any, kept_variance: Any, momentum: float, eps: float, counts: Any
) -> Any:
    counts = _wide(counts).reshape(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((inverses.pow(-2) - eps + (means - mean).square()) * counts).sum(0)
    for kept, new in ((kept_mean, mean), (kept_variance, squares / (total - 1))):
        if kept is not None:
            kept.copy_(_wide(kept).lerp(new, momentum))
    return mean, (squares / total + eps).rsqrt()


@_form("batch_norm_elemt")
def _normalise(x: Any, weight: Any, bias: Any, mean: Any, inverse: Any, _eps: float) -> Any:
    scale = inverse if weight is None else inverse * weight
    return (x - _per_channel(mean, x)) * _per_channel(scale, x) + (0 if bias is None else _per_channel(bias, x))


@_form("batch_norm_backward_reduce")
def _backward_sums(grad: Any, x: Any, mean: Any, inverse: Any, *_: Any) -> Any:
    total = _wide(grad).sum(_across_channels(x))
    centred = (grad * (x - _per_channel(mean, x))).sum(_across_channels(x))
    return total, centred, centred * inverse, total


@_form("batch_norm_backward_elemt")
def _backward_elements(
    grad: Any, x: Any, mean: Any, inverse: Any, weight: Any, total: Any, centred: Any, counts: Any
) -> Any:
    count = counts.sum()
    along = (x - _per_channel(mean, x)) * _per_channel(centred / count * inverse.square(), x)
    scale = inverse if weight is None else inverse * weight
    return (grad - _per_channel(total / count, x) - along) * _per_channel(scale, x)


@_form("cudnn_grid_sampler")
def _grid_sample(image: Any, grid: Any) -> Any:
    return aten.grid_sampler_2d(_wide(image), _wide(grid), 0, 0, True)


@_form("cudnn_grid_sampler_backward")
def _grid_sample_backward(image: Any, grid: Any, grad: Any) -> Any:
    return aten.grid_sampler_2d_backward(_wide(grad), _wide(image), _wide(grid), 0, 0, True, [True, True])


@_form("log_sigmoid_backward")
def _log_sigmoid_backward(grad: Any, x: Any, _buffer: Any) -> Any:
    """The CPU's kernel reads a buffer that CUDA's forward leaves empty."""
    return grad * _wide(x).neg().sigmoid()


@_form("_use_cudnn_ctc_loss", "_use_cudnn_ctc_loss.Tensor", "_use_miopen_ctc_loss", "_use_miopen_ctc_loss.Tensor")
def _leave_the_choice(*_: Any) -> None:
    """These pick a kernel, and the CUDA side has answered already."""


# Recurrent cells. The last output is the workspace that backward reads.


def run_recurrent_layers_by_cell() -> None:
    """cuDNN runs a whole layer on weights that it lays out itself. Without it, PyTorch calls the cells below."""

    def without_cudnn(method: Form) -> Form:
        @functools.wraps(method)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            before = torch._C._get_cudnn_enabled()
            torch._C._set_cudnn_enabled(False)
            try:
                return method(*args, **kwargs)
            finally:
                torch._C._set_cudnn_enabled(before)

        return wrapped

    torch.nn.RNNBase.flatten_parameters = without_cudnn(torch.nn.RNNBase.flatten_parameters)
    for layer in (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU):
        layer.forward = without_cudnn(layer.forward)


@_form("_thnn_fused_lstm_cell")
def _lstm_cell(from_input: Any, from_hidden: Any, cell: Any, *biases: Any) -> Any:
    gates = _wide(from_input) + from_hidden + sum(_wide(bias) for bias in biases if bias is not None)
    entering, forget, candidate, leaving = gates.chunk(4, 1)
    entering, forget, candidate, leaving = entering.sigmoid(), forget.sigmoid(), candidate.tanh(), leaving.sigmoid()
    cell = forget * cell + entering * candidate
    return leaving * cell.tanh(), cell, torch.cat([entering, forget, candidate, leaving], 1)


@_form("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(of_hidden: Any, of_cell: Any, before: Any, after: Any, workspace: Any, _bias: bool) -> Any:
    entering, forget, candidate, leaving = _wide(workspace).chunk(4, 1)
    of_hidden, of_cell = (0 if grad is None else _wide(grad) for grad in (of_hidden, of_cell))
    squashed = _wide(after).tanh()
    of_cell = of_cell + of_hidden * leaving * (1 - squashed.square())
    parts = [
        of_cell * candidate * entering * (1 - entering),
        of_cell * before * forget * (1 - forget),
        of_cell * entering * (1 - candidate.square()),
        of_hidden * squashed * leaving * (1 - leaving),
    ]
    of_gates = torch.cat(parts, 1)
    return of_gates, of_cell * forget, of_gates.sum(0)


@_form("_thnn_fused_gru_cell")
def _gru_cell(from_input: Any, from_hidden: Any, hidden: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    inputs = (_wide(from_input) + (0 if input_bias is None else input_bias)).chunk(3, 1)
    states = (_wide(from_hidden) + (0 if hidden_bias is None else hidden_bias)).chunk(3, 1)
    reset, update = (inputs[0] + states[0]).sigmoid(), (inputs[1] + states[1]).sigmoid()
    new = (inputs[2] + reset * states[2]).tanh()
    return new + update * (hidden - new), torch.cat([reset, update, new, _wide(hidden), states[2]], 1)


@_form("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad: Any, workspace: Any, _bias: bool) -> Any:
    reset, update, new, hidden, state = _wide(workspace).chunk(5, 1)
    of_new = grad * (1 - update) * (1 - new.square())
    gates = [of_new * state * reset * (1 - reset), grad * (hidden - new) * update * (1 - update)]
    of_input, of_hidden = torch.cat([*gates, of_new], 1), torch.cat([*gates, of_new * reset], 1)
    return of_input, of_hidden, grad * update, of_input.sum(0), of_hidden.sum(0)


# Loss scaling and fused optimizers, which gained CPU kernels only after PyTorch 2.1.


def _unscale(grads: Any, found_inf: Any, inverse_scale: Any) -> None:
    for grad in grads:
        if not grad.isfinite().all():
            found_inf.fill_(1)
        grad.copy_(_wide(grad) * inverse_scale.reshape(()))


def _update_scale(scale: Any, successes: Any, found_inf: Any, growth: float, backoff: float, interval: int) -> Any:
    if found_inf.item():
        successes.zero_()
        return scale.mul_(backoff)
    if successes.add_(1).item() == interval:
        successes.zero_()
        if (scale * growth).isfinite().all():
            scale.mul_(growth)
    return scale


def _fused_adam(decoupled: bool, *lists: Any, grad_scale: Any = None, found_inf: Any = None, **options: Any) -> None:
    if found_inf is not None and found_inf.item():
        return
    parameters, grads, averages, squares, largest, steps = lists
    rate, first, second = float(options["lr"]), options["beta1"], options["beta2"]
    for index, (parameter, grad, step) in enumerate(zip(parameters, grads, steps)):
        if grad_scale is not None:
            grad.copy_(_wide(grad) / grad_scale.reshape(()))
        value, grad = _wide(parameter), -_wide(grad) if options["maximize"] else _wide(grad)
        if decoupled:
            value = value * (1 - rate * options["weight_decay"])
        else:
            grad = grad + options["weight_decay"] * value
        average = _wide(averages[index].copy_(_wide(averages[index]).lerp(grad, 1 - first)))
        square = _wide(squares[index].copy_(_wide(squares[index]).lerp(grad.square(), 1 - second)))
        if options["amsgrad"]:
            square = _wide(largest[index].copy_(_wide(largest[index]).maximum(square)))
        spread = (square / (1 - second ** step.item())).sqrt() + options["eps"]
        parameter.copy_(value - rate / (1 - first ** step.item()) * average / spread)


if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_amp_update_scale_", "CPU"):
    _form("_amp_foreach_non_finite_check_and_unscale_")(_unscale)
    _form("_amp_update_scale_")(_update_scale)
if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_adam_", "CPU"):
    _form("_fused_adam_", "_fused_adam_.tensor_lr")(functools.partial(_fused_adam, False))
    _form("_fused_adamw_", "_fused_adamw_.tensor_lr")(functools.partial(_fused_adam, True))
