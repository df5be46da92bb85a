"""Resolves a model's files, config and digest once, and opens exactly those again in a worker."""

import hashlib
import json
import re
import socket
from collections.abc import Iterable
from pathlib import Path

from stanchion.checkpoint.config import Values, read_config
from stanchion.checkpoint.folder import weight_files
from stanchion.checkpoint.formats.methods import Method
from stanchion.checkpoint.names import HEAD, embedding_of, module_names, tower_of
from stanchion.checkpoint.sentence import DENSE_WEIGHTS
from stanchion.checkpoint.tensors import Tensor, read_headers
from stanchion.checkpoint.weights import StoredWeights
from stanchion.models import build_model
from stanchion.models.config import ModelConfig
from stanchion.models.pooling import PoolingModel
from stanchion.models.towers import build_tower
from stanchion.models.towers.tower import VISION
from stanchion.ops import Model, costs
from stanchion.types.errors import StartupError
from stanchion.types.worker import Identity, WeightFile, WorkerConfig

HASHED_BYTES = 256 << 20  # reading more would slow the start
SAMPLES, SAMPLE_BYTES = 32, 4096
SHA256 = re.compile(r"[0-9a-f]{64}")


def identify(folder: Path | str, config: Values | None = None) -> Identity:
    """Refuses a checkpoint that does not fit its config. `config` is what `read_config` gave."""
    folder = Path(folder)
    config = config or read_config(folder)
    model, method = build_model(config), Method.of(config)
    names = [*_weight_names(folder), *_dense_files(model)]
    files = tuple(_describe(folder, folder / name) for name in names)
    published = _read_tensors(folder, names, model)
    weights = StoredWeights(published, model, method)
    if _has_own_head(weights, model):  # as in transformers, it overrules the config
        config = config | {"tie_word_embeddings": False}
        weights = StoredWeights(published, build_model(config), method)
    stored = {name for tensor in weights.tensors if (name := tower_of(tensor))}
    if not stored:  # it was saved without its tower
        config = {key: value for key, value in config.items() if key != VISION}
    tower = build_tower(ModelConfig(config))
    weights.check(tower)
    loaded = map(tower_of, costs.tensor_shapes(tower.calls if tower else []))
    return Identity(
        str(folder),
        config,
        files,
        socket.gethostname(),
        digest(_config_that_bears_on_scores(config), _contents(folder, files)),
        model.overflows_float16,
        tuple(sorted(stored.difference(loaded))),
    )


def pin(folder: Path, config: Values) -> Identity:
    """For files that are no whole model, such as a draft head's. Their reader checks them."""
    files = tuple(_describe(folder, folder / name) for name in _weight_names(folder))
    contents = digest(config, _contents(folder, files))
    return Identity(str(folder), config, files, socket.gethostname(), contents)


def open_model(identity: Identity, quantization: str | None) -> tuple[Model, StoredWeights]:
    folder, model = Path(identity.folder), build_model(identity.config)
    # Headers first: from here on, every read notices a change.
    published = _read_tensors(folder, [file.name for file in identity.files], model)
    _check_unchanged(identity)
    return model, StoredWeights(published, model, Method.of(identity.config), quantization)


def open_tensors(identity: Identity) -> dict[str, Tensor]:
    """For a reader that builds its own model."""
    published = read_headers(Path(identity.folder, file.name) for file in identity.files)
    _check_unchanged(identity)
    return published


def _check_unchanged(identity: Identity) -> None:
    folder = Path(identity.folder)
    is_same_host = identity.host == socket.gethostname()  # a copy on another has its own times
    for file in identity.files:
        found = _describe(folder, folder / file.name)
        if found.sample != file.sample or (is_same_host and found != file):
            raise StartupError(
                f"{folder / file.name} is not the file that this engine started with; "
                "put that back, or start again to serve the new one"
            )


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def scores_digest(config: WorkerConfig) -> str:
    """Of all that a settled worker's results depend on, but for Stanchion's own version."""
    formats = config.dtype, config.kv_cache_dtype, config.product_dtype, config.quantization
    return digest(config.model.digest, config.backend, formats)


def files_digest(paths: Iterable[Path]) -> str:
    """Of small files' contents. One that is missing is left out."""
    return digest(*(_content_hash(path) for path in paths if path.exists()))


def _weight_names(folder: Path) -> list[str]:
    if not (paths := weight_files(folder)):
        raise StartupError(f"{folder} has no .safetensors file")
    return [str(path.relative_to(folder)) for path in paths]


def _dense_files(model: Model) -> list[str]:
    modules = model.pooler.dense if isinstance(model, PoolingModel) else ()
    return [str(Path(module.name).with_name(DENSE_WEIGHTS)) for module in modules]


def _read_tensors(folder: Path, names: list[str], model: Model) -> dict[str, Tensor]:
    """Every Dense module gives its tensors the same names, so they take its folder's too."""
    dense = _dense_files(model)
    tensors = read_headers(folder / name for name in names if name not in dense)
    for file in dense:
        own = read_headers([folder / file])
        tensors |= {f"{Path(file).parent}/{name}": tensor for name, tensor in own.items()}
    return tensors


def _has_own_head(weights: StoredWeights, model: Model) -> bool:
    """Whether a model that expects no head has one that is not a copy of its embedding."""
    stored = {name: t for name, t in weights.tensors.items() if name.startswith(f"{HEAD}.")}
    if model.emits or not stored or HEAD in module_names(model):
        return False
    head, table = stored.get(f"{HEAD}.weight"), weights.tensors.get(f"{embedding_of(model)}.weight")
    return not (head and table and head.equals(table))


def _config_that_bears_on_scores(config: Values) -> Values:
    """Only longrope computes differently for another --max-model-len."""
    is_longrope = "long_factor" in str([config.get("rope_parameters"), config.get("rope_scaling")])
    return config if is_longrope else config | {"max_model_len": None}


def _describe(folder: Path, path: Path) -> WeightFile:
    try:
        status, sample = path.stat(), hashlib.sha256()
        with path.open("rb") as file:
            for place in range(SAMPLES + 1):
                file.seek(max(0, status.st_size - SAMPLE_BYTES) * place // SAMPLES)
                sample.update(file.read(SAMPLE_BYTES))
    except FileNotFoundError:
        raise StartupError(f"the checkpoint's file {path} is missing") from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    name = str(path.relative_to(folder))
    return WeightFile(name, digest(status.st_size, sample.hexdigest()), status.st_mtime_ns)


def _contents(folder: Path, files: tuple[WeightFile, ...]) -> list[object]:
    is_light = sum((folder / file.name).stat().st_size for file in files) <= HASHED_BYTES

    def content(file: WeightFile) -> object:
        path = folder / file.name
        if SHA256.fullmatch(name := path.resolve().name):  # the Hub's cache names it by its hash
            return name
        return _content_hash(path) if is_light else (file.sample, file.modified)

    return list(map(content, files))


def _content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
