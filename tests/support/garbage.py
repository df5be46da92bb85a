"""For tests of what reference counts alone must free."""

import gc
from contextlib import contextmanager


@contextmanager
def uncollected():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
