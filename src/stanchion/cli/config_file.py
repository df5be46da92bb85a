"""Reads the YAML file that --config names."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from stanchion.types.errors import StartupError

# YAML takes a key that starts with *, & or ! for one of these, and its errors quote them.
QUOTED_NAME = re.compile(r"(alias|anchor|tag|handle) ['\"].*")
# YAML 1.1 takes 1e-2 for text. One without a sign stays so, since it may be a commit.
EXPONENT = re.compile(r"[-+]?\d+[eE][-+]\d+$")


def read_entries(path: Path) -> Iterator[tuple[str, list[str] | None]]:
    """Each key, with its values as a command line would spell them. None if it has no value."""
    import yaml

    class Loader(yaml.SafeLoader):
        pass

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT, None)
    try:
        content = path.read_bytes()
        # From a stream, or an error would quote its line, which may hold a key.
        typed = yaml.load(io.BytesIO(content), Loader) or {}
        # As text too, or YAML would make numbers of the revision 1.10 and the key 0123.
        texts = yaml.load(io.BytesIO(content), yaml.BaseLoader) or {}
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = QUOTED_NAME.sub(r"\1", str(error)).replace('in "<file>", ', "at ")
        raise StartupError(f"{path} is not valid YAML: {cause}") from None
    if not isinstance(typed, dict):
        raise StartupError(f"{path} must hold lines of the form `flag: value`")
    for key, value in typed.items():
        # A merge key brings entries that only `typed` has.
        given = value if isinstance(value, dict) else texts.get(key, value)
        items = given if isinstance(given, list) else [given]
        if value is not None:
            yield str(key), list(map(_spelled, items))
        elif given == "":  # and not a null that is written out, as programs dump what is unset
            yield str(key), None


def _spelled(item: object) -> str:
    return json.dumps(item, default=str) if isinstance(item, dict) else str(item)
