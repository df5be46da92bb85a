"""Checks at start-up that offloaded pages have somewhere to go. Later, a failure is only a miss."""

import errno

from stanchion.backends import host
from stanchion.types.config import EngineConfig
from stanchion.types.errors import StartupError
from stanchion.worker.page_files import PageFiles


def check_stores(config: EngineConfig) -> None:
    if config.stores is None or config.is_on_ray:  # whose nodes have their own memory and disks
        return
    wanted, free = config.stores.memory_bytes * config.data_parallel_size, host.available_memory()
    if wanted > free:
        raise StartupError(
            f"--kv-offloading-size {config.kv_offloading_size:g} asks for {wanted / 2**30:.1f} GiB "
            f"in all, but only {free / 2**30:.1f} GiB of memory are free"
        )
    try:
        if config.stores.folder:
            PageFiles(config.stores.folder).prepare()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # there may be room later
            raise StartupError(
                f"cannot keep pages in --kv-cache-dir {config.kv_cache_dir}: {error.strerror}"
            ) from None
