"""The virtual GPU declares NVIDIA's types and numbers itself. These hold it to the headers and to PyTorch's imports."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import OLDER_PYTHONS, OOMLESS, PYTHON, ROOT

LIBRARY = Path(shutil.which(OOMLESS)).resolve().parents[1] / "lib/oomless/driver/libcuda.so.1"
# They report a version or an error's text, and work without a card.
LEFT_TO_NVIDIA = re.compile(r"(Get(Cudart)?Version|GetProperty|ErrorString)$")

CHECKS = """
#include <cstddef>
#include <type_traits>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cublasLt.h>
#include <cudnn.h>
#include <nccl.h>
#define PROPERTY(field, type, offset12, offset13, attribute, number, value) ATTRIBUTE(attribute, number, value) \\
  static_assert(offsetof(cudaDeviceProp, field) == (CUDART_VERSION < 13000 ? offset12 : offset13)); \\
  static_assert(sizeof(cudaDeviceProp{}.field) == sizeof(type));
#define ATTRIBUTE(attribute, number, value) static_assert(cudaDevAttr##attribute == number);
#include "vgpu/properties.def"
#if CUDART_VERSION >= 13000  // older cuDNNs lack the newest names
#define CONSTANT(name, value) static_assert(CUDNN_##name == value);
#include "vgpu/cudnn_backend.def"
#endif
static_assert(sizeof(cudaDeviceProp) == (CUDART_VERSION < 13000 ? 1032 : 1008));
static_assert(offsetof(cudaDeviceProp, uuid) == 256 && offsetof(cudaDeviceProp, totalGlobalMem) == 288);
static_assert(offsetof(cudaPointerAttributes, hostPointer) == 16 && cudaMemoryTypeDevice == 2);
static_assert(offsetof(cudaFuncAttributes, maxDynamicSharedSizeBytes) == 44);
static_assert(offsetof(CUmemAllocationProp, location.id) == 12 && sizeof(cublasLtMatmulHeuristicResult_t) == 96);
static_assert(cudaErrorMemoryAllocation == 2 && cudaErrorNotSupported == 801 && cudaErrorInvalidDevice == 101);
static_assert(sizeof(ncclUniqueId) == 128 && ncclFloat16 == 6 && ncclBfloat16 == 9 && ncclAvg == 4 && ncclNumOps == 5);

template <int Slot, class First, class... Rest> struct At : At<Slot - 1, Rest...> {};
template <class First, class... Rest> struct At<0, First, Rest...> { using Type = First; };
template <int Slot, class Result, class... Arguments> constexpr size_t stored_size(Result (*)(Arguments...)) {
  return sizeof(*std::declval<typename At<Slot, Arguments...>::Type>());
}
using Handle = void*;
"""


def site_packages(python):
    return next(Path(python).parents[1].glob("lib/python*/site-packages"))


def symbols(library, which):
    listing = subprocess.run(["nm", "-D", which, library], capture_output=True, text=True, check=True).stdout
    return {line.split()[-1].partition("@")[0] for line in listing.splitlines()}


@pytest.mark.parametrize("python", [PYTHON, *OLDER_PYTHONS])
def test_every_import_of_pytorch_is_answered(python):
    names = ("libtorch_cuda", "libc10_cuda", "libtorch_python", "libtorch_cuda_linalg", "libcaffe2_nvrtc")
    imports = set().union(*(symbols(site_packages(python) / f"torch/lib/{name}.so", "-u") for name in names))
    cuda = {
        name for name in imports if re.match(r"__cuda|cu(da|blas|dnn|fft|solver|sparse)?(?!File)[A-Z]|nccl[A-Z]", name)
    }
    assert len(cuda) > 400
    assert {name for name in cuda - symbols(LIBRARY, "--defined-only") if not LEFT_TO_NVIDIA.search(name)} == set()


@pytest.mark.parametrize("python", [PYTHON, *OLDER_PYTHONS[:1]])
def test_declarations_match_the_headers(tmp_path, python):
    folders = sorted(site_packages(python).glob("nvidia/*/include")) + [Path("/usr/local/cuda/include")]
    if not any((folder / "crt/host_defines.h").exists() for folder in folders):
        pytest.skip("NVIDIA's headers are not installed")
    source = CHECKS
    if python == PYTHON:
        table = (ROOT / "src/vgpu/calls.def").read_text()
        source += "#include <cusolverDn.h>\n#include <cusparse.h>\n"
        overloaded = "(?!cudaEventCreate,|cudaGraphInstantiate,)"
        outputs = [(*found, "Handle") for found in re.findall(rf"MAKES_HANDLE\({overloaded}(\w+), (\d+)\)", table)]
        outputs += [(*found, "int") for found in re.findall(r"SOLVER_SCRATCH\((\w+), (\d+)\)", table)]
        outputs += [(*found, "size_t") for found in re.findall(r"SOLVER_SCRATCH_64\((\w+), (\d+)", table)]
        outputs += re.findall(r"ANSWERS\(((?!nvml)\w+), (\d+), (\w+)", table)
        source += "".join(
            f"static_assert(stored_size<{slot}>({name}) == sizeof({kind}));\n" for name, slot, kind in outputs
        )
    (tmp_path / "abi.cpp").write_text(source)
    includes = [f"-I{folder}" for folder in (ROOT / "src", *folders)]
    done = subprocess.run(
        ["c++", "-std=c++20", "-w", "-fsyntax-only", *includes, tmp_path / "abi.cpp"], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()[:4000]
