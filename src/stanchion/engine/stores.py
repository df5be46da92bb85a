"""Checks at start-up that offloaded pages have somewhere to go. Later, a failure is only a miss."""

import errno
import os
from collections.abc import Iterator

from stanchion.backends import host
from stanchion.types.config import EngineConfig
from stanchion.types.errors import StartupError
from stanchion.types.transfer import Stores
from stanchion.worker.page_files import PageFiles


def check_stores(config: EngineConfig) -> None:
    if config.stores is None or config.is_on_ray:  # whose nodes have their own memory and disks
        return
    if problem := _lack_of_memory(config, config.stores):
        raise StartupError(problem)
    try:
        if config.stores.folder:
            PageFiles(config.stores.folder).prepare()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # there may be room later
            raise StartupError(_folder_problem(config, error.strerror)) from None


def foresee_stores(config: EngineConfig) -> Iterator[str]:
    """What `check_stores` would refuse, as far as can be told without writing."""
    if config.stores is None or config.is_on_ray:
        return
    if problem := _lack_of_memory(config, config.stores):
        yield problem
    if config.stores.folder:
        root = PageFiles(config.stores.folder).root
        nearest = next(path for path in (root, *root.parents) if os.path.lexists(path))
        if not (os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir()):
            yield _folder_problem(config, f"{nearest} is not a folder that can be written")


def _lack_of_memory(config: EngineConfig, stores: Stores) -> str | None:
    wanted, free = stores.memory_bytes * config.data_parallel_size, host.available_memory()
    if wanted <= free:
        return None
    return (
        f"--kv-offloading-size {config.kv_offloading_size:g} asks for {wanted / 2**30:.1f} GiB "
        f"in all, but only {free / 2**30:.1f} GiB of memory are free"
    )


def _folder_problem(config: EngineConfig, cause: str | None) -> str:
    return f"cannot keep pages in --kv-cache-dir {config.kv_cache_dir}: {cause}"
