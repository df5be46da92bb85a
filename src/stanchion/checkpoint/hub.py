"""Finds a model's folder: a local path, or a snapshot in the Hub's cache, which it completes."""

import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from stat import S_ISDIR
from typing import Self

from stanchion.checkpoint import sentence
from stanchion.checkpoint.folder import (
    GGUF,
    OTHER_WEIGHTS,
    exists,
    indexed_files,
    refuse_file,
    refuse_other_kinds,
    weight_files,
)
from stanchion.types.errors import StartupError, one_line

log = logging.getLogger(__name__)

SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "quant*.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
    "*.safetensors.index.json",
    *sentence.FILES,
]
PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
OTHER_VOCABULARIES = ["tiktoken.model", "tekken.json", "vocab.json", "merges.txt", "vocab.txt"]


@dataclass(frozen=True, slots=True)
class Repository:
    """A folder that has its small files. Its weights may be on the Hub still."""

    name: str
    folder: Path
    cache: str | None = None
    commit: str | None = None  # None for a local folder

    @classmethod
    def find(cls, name: str, revision: str | None, cache: str | None) -> Self:
        """A cached commit is completed, and never exchanged for a newer one."""
        if local := _local(name):
            return cls(name, local)
        folder = _cached(name, revision, cache) or _download(name, revision, cache, SMALL_FILES)
        repository = cls(name, folder, cache, folder.name)
        if repository._listing() is None and not repository._hub_answers():
            return repository
        repository._complete(SMALL_FILES)
        if not exists(folder / "tokenizer.json"):
            repository._complete(OTHER_VOCABULARIES)
        if dense := sentence.dense_files(folder):
            repository._complete(dense)
        with suppress(StartupError):  # text needs none of them, so a cache may well lack them
            repository._complete(PROCESSOR_FILES)
        return repository

    def check_kind(self) -> None:
        """Refuses what is not a model in safetensors."""
        # A large GGUF model has a folder of files for each of its types.
        paths = [*self.folder.glob("*"), *self.folder.glob("*/*.gguf")]
        files = self._listing() or [str(path.relative_to(self.folder)) for path in paths]
        refuse_other_kinds(self.name, files)

    @property
    def lacks_processor(self) -> bool:
        """Whether the image processor's settings are published, but could not be fetched."""
        return self._listing() is not None and not self._has(PROCESSOR_FILES)

    @property
    def has_weights(self) -> bool:
        if self.commit is not None and self._listing() is not None:
            return self._has(self._weight_patterns())
        paths = weight_files(self.folder)
        return bool(paths) and all(map(exists, paths))

    def check_shards(self) -> None:
        """Refuses a local folder with only some of its weights. Nothing will fetch the rest."""
        paths = weight_files(self.folder) if self.commit is None else []
        missing = [path for path in paths if not exists(path)]
        if missing and any(map(os.path.lexists, paths)):
            raise StartupError(f"the checkpoint's file {missing[0]} is missing")

    def fetch_weights(self) -> None:
        if self.commit is not None and not self.has_weights:
            log.info("Downloading %s", self.name)
            _download(self.name, self.commit, self.cache, self._weight_patterns())

    def _hub_answers(self) -> bool:
        """The client's own request for the list of files would wait without end."""
        from huggingface_hub import HfApi, constants

        if constants.HF_HUB_OFFLINE:
            return False
        try:
            seconds = constants.HF_HUB_ETAG_TIMEOUT
            HfApi().model_info(self.name, revision=self.commit, timeout=seconds)
        except Exception as error:  # the client lets its HTTP library's errors through
            notice = "Going on with the cached files of %s, since the Hub did not list its own: %s"
            log.warning(notice, self.name, one_line(error))
            return False
        return True

    def _complete(self, patterns: list[str]) -> None:
        if not self._has(patterns):
            _download(self.name, self.commit, self.cache, patterns)

    def _weight_patterns(self) -> list[str]:
        if "model.safetensors" in (self._listing() or ()):
            return ["model.safetensors"]
        return indexed_files(self.folder) or ["*.safetensors"]

    def _has(self, patterns: Sequence[str]) -> bool:
        """Only a list of the commit's files can tell a missing file from one that never was."""
        listing = self._listing()
        wanted = (name for name in listing or () if _matches(name, patterns))
        ignored = _ignored(patterns)
        return listing is not None and all(
            exists(self.folder / name) for name in wanted if not _matches(name, ignored)
        )

    def _listing(self) -> list[str] | None:
        """The client keeps it from its first download of a whole snapshot."""
        if self.commit is None:
            return None
        from huggingface_hub import errors, get_cached_repo_tree

        try:
            files = get_cached_repo_tree(self.name, revision=self.commit, cache_dir=self.cache)
        except errors.CachedRepoTreeNotFoundError:
            return None
        return [file.path for file in files]


def model_folder(name: str, revision: str | None, cache: str | None) -> Path:
    """With its weights."""
    repository = Repository.find(name, revision, cache)
    repository.fetch_weights()
    return repository.folder


def tokenizer_folder(name: str, revision: str | None, cache: str | None) -> Path:
    return Repository.find(name, revision, cache).folder


def files_folder(name: str, cache: str | None, files: list[str]) -> Path:
    """Of something that is not a whole model. On the Hub, its newest commit."""
    return _local(name) or _download(name, None, cache, files)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _ignored(patterns: Sequence[str]) -> list[str]:
    """Wildcards would also match copies in other formats. What an index names is never one."""
    has_wildcard = any("*" in pattern for pattern in patterns)
    return [*OTHER_WEIGHTS, "*/*.safetensors*"] if has_wildcard else []


def _local(name: str) -> Path | None:
    try:
        path = Path(name).expanduser()
        with suppress(FileNotFoundError, NotADirectoryError):
            if name and S_ISDIR(path.stat().st_mode):  # from Python 3.14, is_dir hides every error
                return path.absolute()
    except (OSError, RuntimeError, ValueError):  # too long, forbidden, or an unknown user's ~
        raise StartupError(f"cannot open the path {name[:200]!r}") from None
    if name.lower().endswith(".gguf") or "-gguf:" in name.lower():
        raise StartupError(f"{name} is {GGUF}")
    if path.is_file():
        refuse_file(path)
    if not name or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise StartupError(f"there is no model folder at {name!r}")
    return None


def _cached(name: str, revision: str | None, cache: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for file in ("config.json", "tokenizer.json"):
        try:
            root = cache and Path(cache).expanduser()  # as the client's other functions do
            found = try_to_load_from_cache(name, file, root, revision)
        except ValueError:
            raise StartupError(f"{name!r} is neither a folder nor a name on the Hub") from None
        except (OSError, RuntimeError) as error:  # forbidden, or an unknown user's ~
            raise StartupError(f"cannot read the Hub's cache: {error}") from None
        if isinstance(found, str):
            return Path(found).parent
    return None


def _download(name: str, revision: str | None, cache: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                cache_dir=cache,
                allow_patterns=patterns,
                ignore_patterns=_ignored(patterns),
            )
        )
    except errors.GatedRepoError:
        cause = "it is gated; accept its terms on the Hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision}"
    except errors.RepositoryNotFoundError:
        cause = "there is no such folder or Hub model (a private one needs HF_TOKEN)"
    except errors.LocalEntryNotFoundError as error:
        cause = "it is not a folder, it is not wholly in the cache, and "
        if isinstance(error.__cause__, errors.OfflineModeIsEnabled):
            cause += "HF_HUB_OFFLINE is set"
        else:
            cause += f"the Hub did not supply it: {one_line(error.__cause__ or error)}"
    except json.JSONDecodeError:
        cause = "the Hub's answer is not JSON; check HF_ENDPOINT and any proxy"
    except Exception as error:  # the Hub's client lets its HTTP library's errors through
        cause = one_line(error)
    raise StartupError(f"cannot get the model {name}: {cause}")
