"""The tests start and call servers just as the benchmarks do."""

from benchmarks.serving import NGRAM, ROOT, SERVE, STANCHION, Server, eventually, serve

__all__ = ["NGRAM", "ROOT", "SERVE", "STANCHION", "Server", "eventually", "serve"]
