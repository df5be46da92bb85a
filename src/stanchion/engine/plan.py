"""What a model's small files and the flags decide, before any weights are fetched."""

import logging
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec

from stanchion.backends.available import check_backend, likely_choice
from stanchion.checkpoint import hub
from stanchion.checkpoint.config import read_config
from stanchion.checkpoint.formats.methods import Method
from stanchion.checkpoint.precision import check_dtype, product_dtype
from stanchion.checkpoint.quantise import bits_at_load
from stanchion.checkpoint.vision import with_vision
from stanchion.engine import sizing, vectors
from stanchion.engine.adapters import Adapters
from stanchion.engine.drafts import DraftPlan
from stanchion.engine.model import ModelText
from stanchion.models import build_model, pooling
from stanchion.models.pooling import PoolingModel
from stanchion.text.chat import ChatFormat
from stanchion.types.config import EngineConfig, Parsers
from stanchion.types.errors import StartupError, noting, refuse_all
from stanchion.types.worker import Identity, WorkerConfig

log = logging.getLogger(__name__)

NO_PARSERS: Parsers = None, None


class LaunchPlan:
    """A start and a dry run both begin with one, so they refuse the same things."""

    def __init__(self, config: EngineConfig, parsers: Parsers = NO_PARSERS) -> None:
        self.config, self._parsers = config, parsers
        self.repository = hub.Repository.find(config.model, config.revision, config.download_dir)
        self.repository.check_kind()
        self.values = read_config(self.repository.folder, config.max_model_len, config.pooling)
        self.backend, self.device = likely_choice(config.backend, config.device)
        takes_images = config.max_images and pooling.KEY not in self.values
        if takes_images and self.repository.lacks_processor:
            log.warning("Images will be refused until the Hub supplies the processor's settings")
        elif takes_images:
            overrides, is_on_cpu = config.mm_processor_kwargs or {}, self.device == "cpu"
            self.values = with_vision(self.values, self.repository.folder, overrides, is_on_cpu)
        self.model, self.method = build_model(self.values), Method.of(self.values)
        problems: list[str] = []
        with noting(problems):
            self.bits_at_load = bits_at_load(config.quantization, self.method.name)
        with noting(problems):
            self.length = sizing.wanted_length(config, self.model.max_length)
        with noting(problems):
            check_dtype(config.dtype, self.model.overflows_float16)
        with noting(problems):
            self._check_packages()
        if isinstance(self.model, PoolingModel):
            with noting(problems):
                vectors.check_defaults(self.model)
        with noting(problems):
            self.adapters = Adapters(config, self.model)
        self.draft = None
        if choice := config.speculation and config.speculation.draft:
            with noting(problems):
                self.draft = DraftPlan(choice, config, self.repository, self.values, self.model)
        if not config.is_on_ray:  # whose nodes may have other devices
            with noting(problems):
                check_backend(self.backend, self.device)
        refuse_all(problems)

    def _check_packages(self) -> None:
        if self.config.grid.ranks > 1:
            _require("torch", "a tensor or pipeline parallel size above 1")
        if self.config.is_on_ray:
            _require("ray", "--distributed-executor-backend ray")

    @cached_property
    def text(self) -> ModelText:
        config, folder = self.config, self.repository.folder
        tokenizer = folder
        if config.tokenizer or config.tokenizer_revision:
            name = config.tokenizer or config.model
            tokenizer = hub.tokenizer_folder(name, config.tokenizer_revision, config.download_dir)
        text = ModelText.read(config, self.values, folder, tokenizer)
        if isinstance(self.model, PoolingModel):
            text = replace(text, pooling=self.model)
        if self.draft:
            self.draft.check_tokens(text.tokenizer)
        if any(self._parsers):
            ChatFormat(text.template, text.tokenizer, *self._parsers)  # refuses what cannot work
        return text

    def worker_config(self, identity: Identity) -> WorkerConfig:
        config = self.config
        return WorkerConfig(
            model=identity,
            dtype=config.dtype,
            kv_cache_dtype=config.kv_cache_dtype,
            product_dtype=product_dtype(config.product_dtype),
            threads=config.threads,
            quantization=config.quantization,
            backend=config.backend,
            device=config.device,
            memory_share=config.gpu_memory_utilization,
            graph_sizes=config.graph_sizes,
            block_size=config.block_size,
            stores=config.stores,
            adapter_slots=config.adapter_slots,
            max_adapter_rank=self.adapters.max_rank,
            adapter_targets=tuple(sorted(self.adapters.targets)),
        )


def _require(package: str, feature: str) -> None:
    if find_spec(package) is None:
        raise StartupError(
            f"{feature} needs {package}: in Stanchion's source folder, "
            "run pip install '.[distributed]'"
        )
