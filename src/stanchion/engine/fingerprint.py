"""A short name for everything on the server's side that a reply depends on."""

import hashlib
import json
import re
from pathlib import Path

from stanchion.folder import weight_files

HASHED_BYTES = 256 << 20  # reading more would slow the start
SHA256 = re.compile(r"[0-9a-f]{64}")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def model_digest(folder: Path, tokenizer_folder: Path) -> str:
    small = [folder / "config.json", tokenizer_folder / "tokenizer.json"]
    small += [*tokenizer_folder.glob("tokenizer_config.json"), *sorted(folder.glob("quant*.json"))]
    weights = [path for path in weight_files(folder) if path.exists()]
    is_light = sum(path.stat().st_size for path in weights) <= HASHED_BYTES
    return digest(*map(_content_hash, small), *(_identity(path, is_light) for path in weights))


def _identity(path: Path, is_light: bool) -> object:
    if SHA256.fullmatch(name := path.resolve().name):  # the Hub's cache names a file by its hash
        return name
    return _content_hash(path) if is_light else (path.stat().st_size, path.stat().st_mtime_ns)


def _content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
