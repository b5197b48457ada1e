"""Uploads and experiment trackers seem to work, and send nothing. In the sandbox they would fail."""

from __future__ import annotations

import concurrent.futures
import functools
import os
from typing import Any, Callable

from oomless.agent import gateway
from oomless.imports import when_imported

_OFFLINE = {
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # the datasets library reports each load
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}
_HUB_COMMITS = ("create_commit", "upload_file", "upload_folder", "delete_file", "delete_files", "delete_folder")
_HUB_CHANGES = (
    "preupload_lfs_files",
    "upload_large_folder",
    "create_branch",
    "create_tag",
    "delete_branch",
    "delete_tag",
    "delete_repo",
    "update_repo_settings",
    "super_squash_history",
)


def start() -> None:
    os.environ.update(_OFFLINE)
    when_imported("huggingface_hub.hf_api", _mute_hub)
    when_imported("huggingface_hub.repocard", _skip_card_validation)
    when_imported("wandb", _mute_wandb)
    for name in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
        when_imported(name, _skip_histograms)


def _mute_hub(module: Any) -> None:
    def repo_url(api: Any, repo_id: str) -> Any:
        whole_id = repo_id if "/" in repo_id else f"dry-run/{repo_id}"
        return module.RepoUrl(f"https://huggingface.co/{whole_id}", endpoint="https://huggingface.co")

    def commit(api: Any, repo_id: str) -> Any:
        return module.CommitInfo(f"{repo_url(api, repo_id)}/commit/0", "", "", oid="0" * 40)

    def mute(name: str, answer: Callable[[Any, str], Any]) -> None:
        @functools.wraps(getattr(module.HfApi, name))
        def muted(api: Any, *args: Any, **kwargs: Any) -> Any:
            gateway.note("Uploads to the Hugging Face Hub were skipped.")
            first = args[0] if args and name.startswith("create") else "model"
            result = answer(api, str(kwargs.get("repo_id", first)))
            if not kwargs.get("run_as_future"):
                return result
            future: concurrent.futures.Future[Any] = concurrent.futures.Future()
            future.set_result(result)
            return future

        setattr(module.HfApi, name, muted)
        setattr(module, name, getattr(module.api, name))

    answers: dict[str, Callable[[Any, str], Any]] = {"create_repo": repo_url}
    answers.update(dict.fromkeys(_HUB_COMMITS, commit))
    answers.update(dict.fromkeys(_HUB_CHANGES, lambda api, repo_id: None))
    for name, answer in answers.items():
        if hasattr(module.HfApi, name):
            mute(name, answer)


def _skip_card_validation(module: Any) -> None:
    module.RepoCard.validate = lambda self, repo_type=None: None  # it posts the card


def _mute_wandb(module: Any) -> None:
    original = module.init

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> Any:
        gateway.note("wandb was disabled.")
        return original(*args, **{**kwargs, "mode": "disabled"})

    module.init = init
    module.login = lambda *args, **kwargs: True


def _skip_histograms(module: Any) -> None:
    """A histogram reads every value of a tensor that has none."""
    module.SummaryWriter.add_histogram = lambda *args, **kwargs: None
