"""The agent's side of the sandbox's gateway, whose protocol is described in src/hub/look_ups.h."""

from __future__ import annotations

import contextlib
import os
import shutil
from typing import IO, Any

ADDRESS = os.environ.get("OOMLESS_GATEWAY", "")  # empty outside the sandbox
_OUTLINE = "x-oomless-outline"


def route(url: str) -> str:
    """The address at which the gateway serves `url`."""
    if url.startswith(ADDRESS) or not url.startswith(("http://", "https://")):
        return url
    return f"{ADDRESS}/fetch/{url}"


def _open(url: str, headers: dict[str, str], data: bytes | None = None) -> Any:
    import urllib.request

    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(urllib.request.Request(url, data, headers))


def note(sentence: str) -> None:
    """Adds a sentence to the report."""
    if ADDRESS:
        with contextlib.suppress(OSError):
            _open(f"{ADDRESS}/note", {}, sentence.encode()).close()


def download_outline(url: str, headers: dict[str, str], file: IO[bytes]) -> None:
    """Writes a sparse file that lacks the tensors' values. A file of another kind comes whole."""
    with _open(route(url), {**headers, _OUTLINE: "wanted"}) as response:
        size = response.headers.get(_OUTLINE)
        if size is None:
            shutil.copyfileobj(response, file)
            if response.length:
                raise OSError(f"The download of {url} broke off.")
            return
        for line in iter(response.readline, b""):
            offset, length = map(int, line.split())
            file.seek(offset)
            file.write(response.read(length))
    file.truncate(int(size))
