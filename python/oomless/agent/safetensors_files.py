"""Reads and writes safetensors files without the values of weights.

A file that the run writes ends after the tensors that have values, and says so in its metadata.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import json
import os
from typing import IO, Any, Callable

import torch

from oomless.agent import hollow
from oomless.agent.phases import phase
from oomless.agent.stored import has_holes, is_worth_reading, without_values

_WRITTEN_HERE = "oomless"
_PREFIX_BYTES = 8
_DTYPE_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
_DTYPES = {code: getattr(torch, name) for code, name in _DTYPE_NAMES.items() if hasattr(torch, name)}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def write(file: IO[bytes], tensors: dict[str, Any], metadata: dict[str, str] | None) -> None:
    """Takes contiguous tensors on the host or the meta device."""
    valued = {name: tensor for name, tensor in tensors.items() if not tensor.is_meta and not hollow.is_hollow(tensor)}
    header: dict[str, Any] = {"__metadata__": {**(metadata or {}), _WRITTEN_HERE: ""}}
    end = 0
    for name, tensor in {**valued, **tensors}.items():
        begin, end = end, end + tensor.numel() * tensor.element_size()
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    file.write(len(text).to_bytes(_PREFIX_BYTES, "little") + text)
    for tensor in valued.values():
        file.write((ctypes.c_char * (tensor.numel() * tensor.element_size())).from_address(tensor.data_ptr()))


class _File:
    """Stands in for safetensors.safe_open."""

    def __init__(self, opened: Callable[[], IO[bytes]], device: Any) -> None:
        self._opened = opened
        self._device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cpu")
        with opened() as file:
            self._size = file.seek(0, os.SEEK_END)
            self._data = _PREFIX_BYTES + int.from_bytes(self._read(0, _PREFIX_BYTES), "little")
            if self._data > self._size:
                raise ValueError("not a safetensors file")
            self._header = json.loads(self._read(_PREFIX_BYTES, self._data))
            self._metadata = self._header.pop("__metadata__", None) or {}
            self._written_here = self._metadata.pop(_WRITTEN_HERE, None) is not None
            self._is_outline = not self._written_here and has_holes(file)
        if any(entry["dtype"] not in _DTYPES for entry in self._header.values()):
            raise ValueError("unknown dtype")

    def __enter__(self) -> _File:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def keys(self) -> list[str]:
        return sorted(self._header)

    def offset_keys(self) -> list[str]:
        return sorted(self._header, key=lambda name: self._header[name]["data_offsets"])

    def metadata(self) -> dict[str, str] | None:
        return self._metadata or None

    def get_slice(self, name: str) -> _Slice:
        if name not in self._header:
            from safetensors import SafetensorError

            raise SafetensorError(f"File does not contain tensor {name}")
        return _Slice(self._header[name], self._load)

    def get_tensor(self, name: str) -> Any:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, Any]:
        with phase("load"):
            return {name: self.get_tensor(name) for name in self.offset_keys()}

    def _read(self, begin: int, end: int) -> bytearray:
        content = bytearray(end - begin)
        with self._opened() as file:
            file.seek(begin)
            file.readinto(content)  # type: ignore[attr-defined]
        return content

    def _load(self, entry: dict[str, Any], index: Any) -> Any:
        dtype = _DTYPES[entry["dtype"]]
        begin, end = (self._data + offset for offset in entry["data_offsets"])
        is_wanted = self._written_here or is_worth_reading(dtype, end - begin)
        content = self._read(begin, end) if is_wanted and end <= self._size else bytearray()
        if content and not (self._is_outline and content.count(0) == len(content)):
            tensor = torch.frombuffer(content, dtype=dtype).view(entry["shape"])
        else:
            tensor = without_values(entry["shape"], dtype)
        if index is not ...:
            tensor = tensor[index]
        if self._device.type == "cpu":
            return tensor
        with phase("load"):
            return tensor.to(self._device)


class _Slice:
    def __init__(self, entry: dict[str, Any], load: Callable[[dict[str, Any], Any], Any]) -> None:
        self._entry, self._load = entry, load

    def get_shape(self) -> list[int]:
        return list(self._entry["shape"])

    def get_dtype(self) -> str:
        return self._entry["dtype"]

    def __getitem__(self, index: Any) -> Any:
        return self._load(self._entry, index)


def try_open(filename: Any, device: Any) -> _File | None:
    """None for a bad file, so that the library can say what is wrong with it."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        path = os.path.abspath(filename)
        return _File(lambda: open(path, "rb"), device)  # noqa: SIM115
    return None


def replace_saving(module: Any) -> None:
    original_save, original_load = module.save, module.load

    def save(tensors: dict[str, Any], metadata: dict[str, str] | None = None) -> bytes:
        is_valid = all(isinstance(tensor, torch.Tensor) and tensor.is_contiguous() for tensor in tensors.values())
        if not is_valid or any(len(names) > 1 for names in module._find_shared_tensors(tensors)):
            return original_save(tensors, metadata)  # raises the library's own error
        buffer = io.BytesIO()
        with phase("save"):
            write(buffer, {name: tensor.to("cpu") for name, tensor in tensors.items()}, metadata)
        return buffer.getvalue()

    def save_file(tensors: dict[str, Any], filename: Any, metadata: dict[str, str] | None = None) -> None:
        with phase("save"):
            content = save(tensors, metadata)
            with open(filename, "wb") as file:
                file.write(content)

    def load(data: bytes) -> dict[str, Any]:
        with contextlib.suppress(ValueError, KeyError):
            return _File(lambda: io.BytesIO(data), "cpu").get_tensors()
        return original_load(data)

    module.save, module.save_file, module.load = save, save_file, load
