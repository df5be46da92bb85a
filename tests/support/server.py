"""The tests start and call servers just as the benchmarks do."""

import psutil

from benchmarks.serving import NGRAM, ROOT, SERVE, STANCHION, Server, eventually, serve

__all__ = ["NGRAM", "ROOT", "SERVE", "STANCHION", "Server", "eventually", "has_ended", "serve"]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
