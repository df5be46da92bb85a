"""The adapters that requests may name."""

import logging
import os
import threading
from collections.abc import Collection, Mapping
from typing import NamedTuple

from stanchion.checkpoint import hub
from stanchion.checkpoint.adapters import CONFIG, WEIGHTS, read_adapter
from stanchion.checkpoint.names import HEAD, module_names
from stanchion.ops import Model
from stanchion.types import checks
from stanchion.types.adapters import Adapter, LoRARequest, costly_targets
from stanchion.types.config import EngineConfig
from stanchion.types.errors import (
    InvalidRequestError,
    NotFoundError,
    StartupError,
    noting,
    refuse_all,
)

log = logging.getLogger(__name__)

USUAL_RANK = 16  # vLLM's default limit
MAX_NAME_CHARS = 256
OTHER_NAMES = {HEAD, "qkv_proj", "gate_up_proj"}  # of modules that are tied, or that vLLM fuses


class NamedAdapter(NamedTuple):
    path: str
    adapter: Adapter


class Adapters:
    """Any thread may use it. A request keeps its adapter, whatever becomes of the name."""

    def __init__(self, config: EngineConfig, model: Model) -> None:
        self._config, self._model = config, model
        self._changing = threading.Lock()
        self.named: Mapping[str, NamedAdapter] = {}  # replaced, and never changed in place
        problems: list[str] = []
        for name, path in config.named_adapters.items():
            with noting(problems):
                self.named = {**self.named, name: self._read(name, path, config.max_lora_rank)}
        refuse_all(problems)
        modules = [module for each in self.named.values() for module in each.adapter.modules]
        ranks = (module.a.shape[0] for module in modules)
        self.max_rank = config.max_lora_rank or max([USUAL_RANK, *ranks])
        self.targets = costly_targets([*config.lora_target_modules, *(m.name for m in modules)])
        self.has_fixed_slots = False  # as the back end will say
        for target in _unmatched(config.lora_target_modules, model):
            log.warning("--lora-target-modules has %a, which is no module of this model", target)

    def load(self, name: str, path: str, replace: bool, taken: Collection[str] = ()) -> Adapter:
        """May download it. `taken` are the base model's names. Raises InvalidRequestError."""
        if not self._config.adapter_slots:
            raise InvalidRequestError("adapters need --enable-lora, or enable_lora=True")
        if not 0 < len(checks.text("lora_name", name)) <= MAX_NAME_CHARS:
            raise checks.refuse("lora_name", f"1 to {MAX_NAME_CHARS} characters long", name)
        if name in taken:
            raise InvalidRequestError(f"{name!a} is a name of the base model", "lora_name")
        try:
            read = self._read(name, checks.text("lora_path", path), self.max_rank)
        except StartupError as error:
            raise InvalidRequestError(str(error), "lora_path") from None
        lacking = costly_targets(module.name for module in read.adapter.modules) - self.targets
        if lacking and self.has_fixed_slots:
            raise InvalidRequestError(
                f"cannot load the adapter {name!a}: this back end makes its slots at the start; "
                f"start with --lora-target-modules {' '.join(sorted(lacking | self.targets))}",
                "lora_path",
            )
        with self._changing:
            if name in self.named and not replace:
                problem = f"the adapter {name!a} is loaded already; set load_inplace to replace it"
                raise InvalidRequestError(problem, "lora_name")
            self.named = {**self.named, name: read}
        return read.adapter

    def requested(self, request: LoRARequest) -> Adapter:
        """Reads it only if its name is new, or now stands for another path."""
        path, known = os.fspath(request.lora_path), self.named.get(request.lora_name)
        if known and known.path == path and not request.load_inplace:
            return known.adapter
        return self.load(request.lora_name, path, replace=True)

    def unload(self, name: str) -> None:
        with self._changing:
            if name not in self.named:
                raise NotFoundError(f"no adapter is named {name[:200]!a}", "lora_name")
            self.named = {other: each for other, each in self.named.items() if other != name}

    def _read(self, name: str, path: str, max_rank: int | None) -> NamedAdapter:
        config = self._config
        try:
            folder = hub.files_folder(path, config.download_dir, [CONFIG, WEIGHTS])
            adapter = read_adapter(folder, self._model, config.language_model_only, max_rank)
        except (StartupError, OSError) as error:  # such as a full TMPDIR
            raise StartupError(f"cannot load the adapter {name!a}: {error}") from None
        return NamedAdapter(path, adapter)


def _unmatched(targets: Collection[str], model: Model) -> list[str]:
    words = {word for name in module_names(model) for word in name.split(".")} | OTHER_NAMES
    return [target for target in targets if target.rpartition(".")[2] not in words]
