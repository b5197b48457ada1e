"""PyTorch's own features on the virtual GPU. docs/support.md lists them."""

import ctypes
import subprocess
from xml.etree import ElementTree

import cases
import torch
from torch import nn
from torch.nn import functional

MIB = 2**20

# PyTorch allows a kernel for an operator that is never defined, and optimum-quanto has one. No case runs if that fails.
UNDEFINED = torch.library.Library("undefined", "FRAGMENT")
UNDEFINED.impl("operator", lambda x: x, "CUDA")


def growth(work):
    """The most that `work` holds at once, in MiB."""
    work()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / MIB


def case_memory_queries_agree():
    free, total = torch.cuda.mem_get_info()
    properties = torch.cuda.get_device_properties(0)
    assert (properties.name, properties.multi_processor_count) == ("NVIDIA GeForce RTX 3090", 82)
    assert (properties.major, properties.minor, properties.total_memory) == (8, 6, total)
    held = torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda")
    assert free - torch.cuda.mem_get_info()[0] == held.numel()


def case_autocast():
    layer = nn.Linear(1024, 1024).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        assert layer(torch.randn(8, 1024, device="cuda")).dtype == torch.bfloat16


def case_fused_attention_is_linear():
    def attend(dtype, length):
        q = torch.randn(1, 8, length, 64, device="cuda", dtype=dtype, requires_grad=True)
        return growth(lambda: functional.scaled_dot_product_attention(q, q, q).sum().backward())

    for dtype in (torch.float16, torch.float32):
        assert 1.5 < attend(dtype, 16384) / attend(dtype, 8192) < 2.5


def case_convolution_workspace():
    x = torch.randn(8, 64, 256, 256, device="cuda", dtype=torch.half)  # 64 MiB
    layer = nn.Conv2d(64, 64, 3, padding=1, bias=False).cuda().half().requires_grad_(False)
    assert round(growth(lambda: layer(x))) == 3 * 64
    x, layer = x.to(memory_format=torch.channels_last), layer.to(memory_format=torch.channels_last)
    assert round(growth(lambda: layer(x))) == 64


def case_other_convolutions():
    for benchmark in (False, True):
        with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark):
            volume = nn.Sequential(nn.Conv3d(8, 16, 3), nn.BatchNorm3d(16), nn.ConvTranspose3d(16, 8, 2, 2)).cuda()
            volume(torch.randn(2, 8, 18, 34, 34 + benchmark, device="cuda")).sum().backward()
            assert volume[0].weight.grad.shape == volume[0].weight.shape


def case_recurrent_networks():
    for network in (
        nn.LSTM(128, 256, 2, bidirectional=True, dropout=0.1),
        nn.GRU(128, 512),
        nn.LSTM(128, 1024, proj_size=512),
    ):
        network.cuda()
        x = torch.randn(100, 32, 128, device="cuda")
        assert network(x)[0].shape == (100, 32, 512)
        assert 6 < growth(lambda: network(x)[0].sum().backward()) < 400  # noqa: B023
        assert len({weight.untyped_storage().data_ptr() for weight in network.parameters()}) == 1


def case_fft():
    assert torch.fft.fft(torch.ones(4, device="cuda")).real.tolist() == [4, 0, 0, 0]
    x = torch.randn(16, 512, 512, device="cuda", requires_grad=True)
    assert 32 <= growth(lambda: torch.fft.irfft2(torch.fft.rfft2(x)).sum().backward()) < 400


def case_linear_algebra():
    host = torch.tensor([[4.0, 1.0], [1.0, 3.0]])
    functions = (torch.linalg.inv, torch.linalg.cholesky, torch.linalg.svdvals, torch.linalg.eigvalsh, torch.linalg.det)
    for function in functions:
        torch.testing.assert_close(function(host.cuda()).cpu(), function(host))
        assert function(torch.randn(4, 512, 512, device="cuda")).shape[0] == 4
    large = torch.randn(1024, 512, device="cuda")
    assert torch.linalg.qr(large).Q.shape == torch.linalg.svd(large, full_matrices=False).U.shape == large.shape
    assert torch.linalg.solve(large[:512], large[512:]).shape == (512, 512)


def case_cuda_graphs():
    layer, x = nn.Linear(2048, 2048).cuda().requires_grad_(False), torch.randn(2048, 2048, device="cuda")
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        y = layer(x).relu()
    graph.replay()
    del y
    torch.cuda.empty_cache()
    assert any(segment["segment_pool_id"] != (0, 0) for segment in torch.cuda.memory_snapshot())


def case_streams_and_events():
    side, start, end = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    with torch.cuda.stream(side):
        x = torch.arange(5, device="cuda") * 2
    torch.cuda.current_stream().wait_stream(side)
    x.record_stream(torch.cuda.current_stream())
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 0 and x.sum() == 20


def case_data_parallel():
    model = nn.DataParallel(nn.Linear(4096, 4096).cuda())
    model(torch.randn(64, 4096, device="cuda")).sum().backward()
    assert model.module.weight.grad.device.index == 0
    assert torch.cuda.max_memory_allocated(1) >= 64 * MIB


def case_optimizers():
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        layer = nn.Linear(1024, 1024).cuda()
        optimizer = torch.optim.AdamW(layer.parameters(), **options)
        layer(torch.randn(8, 1024, device="cuda")).sum().backward()
        nn.utils.clip_grad_norm_(layer.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()
        assert optimizer.state[layer.weight]["step"].item() == 1


def case_checkpointing():
    from torch.utils.checkpoint import checkpoint_sequential

    model = nn.Sequential(*(nn.GELU() for _ in range(16)))
    x = torch.randn(1024, 4096, device="cuda", requires_grad=True)  # 16 MiB
    assert growth(lambda: model(x).sum().backward()) >= 16 * 16
    for reentrant in (True, False):
        assert growth(lambda: checkpoint_sequential(model, 4, x, use_reentrant=reentrant).sum().backward()) <= 9 * 16  # noqa: B023


def case_launch_limits():
    def attend(heads):
        q = torch.empty(1, heads, 8, 8, device="cuda")
        return functional.scaled_dot_product_attention(q, q, q)

    launch = ctypes.CDLL("libcuda.so.1").cuLaunchKernel
    assert [launch(None, 1, rows, 1, 32, 1, 1, 0, None, None, None) for rows in (65535, 65536)] == [0, 1]
    attend(65535)
    if torch.__version__ >= "2.6":  # later versions may split the heads: pytorch/pytorch#177985
        return
    try:
        attend(65536)  # the float32 kernel has a row of its grid for each head
    except RuntimeError as error:
        assert "invalid configuration argument" in str(error) or "65535" in str(error), error
    else:
        raise AssertionError("a card refuses this launch")
    attend(2)


def case_nvidia_smi():
    def ask(*words):
        return subprocess.run(["nvidia-smi", *words], capture_output=True, text=True, check=True).stdout

    total = torch.cuda.mem_get_info()[1] // MIB
    rows = ask("--query-gpu=index,name,memory.total", "--format=csv,noheader,nounits").splitlines()
    assert rows == [f"{index}, NVIDIA GeForce RTX 3090, {total}" for index in range(2)], rows
    assert ask("-i", "1", "--query-gpu=compute_cap", "--format=csv").split() == ["compute_cap", "8.6"]
    assert len(ask("-L").splitlines()) == len(ElementTree.fromstring(ask("-q", "-x")).findall("gpu")) == 2
    assert f"{total}MiB" in ask()
    assert subprocess.run(["nvidia-smi", "-i", "2"], capture_output=True).returncode == 6


def case_torch_compile():
    def work(x):
        return (x.sin() * 2 + x.cos()).relu() * x

    class Model(nn.Module):
        def forward(self, x):
            return work(x)

    x = torch.randn(4096, 4096, device="cuda")  # 64 MiB
    compiled = torch.compile(nn.Sequential(Model()), fullgraph=True)
    compiled(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compiled(x)
    assert torch.cuda.max_memory_allocated() - before == 64 * MIB  # fused: the result alone


cases.run(globals())
