"""A tensor's lasting place in host memory, and the quick way between that and a copy on the card."""

from __future__ import annotations

from torch import Tensor, UntypedStorage

from oomless.residency.host_memory import COPIED_AS_THEY_ARE, HostMemory
from oomless.runtime import storages


class Home:
    """Copies are made in the tensor's own form, so that one can take its place with no view in between.

    The caller keeps these methods from the script's modes and subclasses.
    """

    __slots__ = ("_form", "key", "on_host", "storage")

    def __init__(self, host: HostMemory, storage: UntypedStorage, like: Tensor) -> None:
        self.storage, self.key = storage, storage._cdata
        self.on_host = host.on_host_like(storage, like)
        self._form = storages.geometry(like) if self.on_host.dtype in COPIED_AS_THEY_ARE else None

    def bind(self, tensor: Tensor, arrived: Tensor) -> storages.Geometry:
        """To an upload of `on_host`. Returns the tensor's form."""
        form = storages.geometry(tensor)
        if form == self._form and not tensor.is_inference():
            storages.set_data(tensor, arrived)
        else:
            storages.rebind(tensor, arrived.untyped_storage(), form)
        return form

    def source_of(self, tensor: Tensor) -> Tensor:
        """All of the tensor's storage, in the form of `on_host`."""
        if storages.geometry(tensor) == self._form and not tensor.is_inference():
            return storages.data_of(tensor)
        return storages.view_of(tensor.untyped_storage(), storages.geometry(self.on_host))
