"""Finds a model's folder: a local path, the Hub's cache, or a download."""

import logging
from pathlib import Path

from stanchion.folder import read_json, weight_files
from stanchion.models import build_model
from stanchion.types.errors import StartupError

log = logging.getLogger(__name__)

SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "quant*.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
    "*.safetensors.index.json",
]


def model_folder(name: str, revision: str | None, cache: str | None) -> Path:
    if local := _local(name):
        return local
    folder = _cached(name, revision, cache, "config.json")
    if folder and _is_whole(folder):
        return folder
    log.info("Downloading %s", name)
    folder = _download(name, revision, cache, SMALL_FILES)
    build_model(read_json(folder / "config.json"))  # refuse before fetching gigabytes
    listed = [str(path.relative_to(folder)) for path in weight_files(folder)]
    return _download(name, revision, cache, listed or ["*.safetensors"])


def tokenizer_folder(name: str, revision: str | None, cache: str | None) -> Path:
    return (
        _local(name)
        or _cached(name, revision, cache, "tokenizer.json")
        or _download(name, revision, cache, SMALL_FILES)
    )


def _is_whole(folder: Path) -> bool:
    """We fetch the weights last, but another program may have fetched them without a tokenizer."""
    weights = weight_files(folder)
    return bool(weights) and all(p.exists() for p in weights) and any(folder.glob("tokenizer*"))


def _local(name: str) -> Path | None:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path.absolute()
    if path.is_file():
        raise StartupError(f"{name} is a file; give the folder that holds config.json")
    if not name or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise StartupError(f"there is no model folder at {name!r}")
    return None


def _cached(name: str, revision: str | None, cache: str | None, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(name, file, cache, revision)
    except ValueError:
        raise StartupError(f"{name!r} is neither a folder nor a name on the Hub") from None
    return Path(found).parent if isinstance(found, str) else None


def _download(name: str, revision: str | None, cache: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                cache_dir=cache,
                allow_patterns=patterns,
                ignore_patterns=["consolidated*", "*/*.safetensors*"],  # copies in other formats
            )
        )
    except errors.GatedRepoError:
        cause = "it is gated; accept its terms on the Hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision}"
    except errors.RepositoryNotFoundError:
        cause = "there is no such folder or Hub model (a private one needs HF_TOKEN)"
    except errors.LocalEntryNotFoundError:
        cause = "it is not a folder, it is not in the cache, and the Hub did not supply it"
    except Exception as error:  # the Hub's client lets its HTTP library's errors through
        cause = " ".join(str(error).split()) or type(error).__name__
    raise StartupError(f"cannot get the model {name}: {cause}")
