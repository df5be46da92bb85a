"""The files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from stanchion.types.errors import StartupError


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except FileNotFoundError:
        if required:
            raise StartupError(f"{path.parent} has no {path.name}") from None
        return {}
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if not isinstance(values, dict):
        raise StartupError(f"cannot read {path}: it is not a JSON object")
    return values


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's files. Those that an index lists may not exist."""
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    indexes = sorted(folder.glob("*.safetensors.index.json"))
    if not indexes:
        return sorted(folder.glob("*.safetensors"))
    index = next((path for path in indexes if path.name.startswith("model.")), indexes[0])
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise StartupError(f"{index} has no weight_map")
    names = {str(name) for name in files.values()}
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise StartupError(f"{index} names a file outside its folder: {outside[0]}")
    return [folder / name for name in sorted(names)]
