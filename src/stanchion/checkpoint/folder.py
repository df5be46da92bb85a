"""The files of a model's folder."""

import json
import logging
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NoReturn

from stanchion.types.errors import StartupError

log = logging.getLogger(__name__)

LFS_POINTER = b"version https://git-lfs"
# Safetensors files that lie beside a model's own: a copy in Mistral's format, and an adapter.
OTHER_WEIGHTS = ["consolidated*", "adapter_model*"]

ADAPTER = "a LoRA adapter, not a whole model; serve its base model, with this in --lora-modules"
GGUF = "GGUF, which is not supported; give the model's safetensors release"
# What a folder is, if it has one of these files and no weights that can be read.
OTHER_KINDS = {
    "adapter_config.json": ADAPTER,
    "*.gguf": GGUF,
    "consolidated*": "in Mistral's own format; give the release that transformers reads",
    "pytorch_model*.bin": "pickled, and loading that could run code; convert it to safetensors",
    "checkpoint-*": "a trainer's output folder; give one of the checkpoint folders inside it",
    "snapshots": "a part of the Hub's cache; give its name, or one of the folders in its snapshots",
}


def exists(path: Path) -> bool:
    """Refuses what may not be looked at, such as a link into another user's cache."""
    try:
        path.stat()
    except PermissionError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (OSError, ValueError):
        return False
    return True


def is_present(path: Path) -> bool:
    """Warns of a broken link, such as a copy of the Hub's cache without its blobs has."""
    is_there = exists(path)
    if not is_there and path.is_symlink():
        log.warning("%s is a link to %s, which is missing", path, path.readlink())
    return is_there


def why_unreadable(path: Path, error: Exception) -> str:
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            return "it is a Git LFS pointer; run `git lfs pull` in its folder"
    return str(error)


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    try:
        if not (is_present(path) or required):
            return {}
        values = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StartupError(f"{path.parent} has no {path.name}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"cannot read {path}: {why_unreadable(path, error)}") from None
    if not isinstance(values, dict):
        raise StartupError(f"cannot read {path}: it is not a JSON object")
    return values


def refuse_other_kinds(model: str, files: Collection[str]) -> None:
    """Says what was given, where these are not a model's files."""
    # Trainers upload their intermediate checkpoints too, in folders.
    own = (name for name in files if "/" not in name and _is_own(name))
    if any(name.endswith((".safetensors", ".safetensors.index.json")) for name in own):
        return
    for pattern, kind in OTHER_KINDS.items():
        if any(fnmatch(name, pattern) for name in files):
            raise StartupError(f"{model} is {kind}")


def refuse_file(path: Path) -> NoReturn:
    """Says what a file is, where a model's folder was wanted."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(4) == b"GGUF":  # Ollama's files are named by their hashes
            raise StartupError(f"{path} is {GGUF}")
    if path.name.startswith("adapter_"):
        raise StartupError(f"{path} is from {ADAPTER}, by its folder")
    raise StartupError(f"{path} is a file; give the folder that holds config.json")


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's files. Those that an index lists may not exist."""
    if exists(folder / "model.safetensors"):
        return [folder / "model.safetensors"]
    return [folder / name for name in indexed_files(folder)] or _own(folder, "*.safetensors")


def indexed_files(folder: Path) -> list[str]:
    indexes = _own(folder, "*.safetensors.index.json")
    if not indexes:
        return []
    index = next((path for path in indexes if path.name.startswith("model.")), indexes[0])
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise StartupError(f"{index} has no weight_map")
    names = {str(name) for name in files.values()}
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise StartupError(f"{index} names a file outside its folder: {outside[0]}")
    return sorted(names)


def _own(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if _is_own(path.name))


def _is_own(name: str) -> bool:
    """macOS leaves a hidden companion beside each file that it copies to another file system."""
    return not any(fnmatch(name, pattern) for pattern in (*OTHER_WEIGHTS, "._*"))
