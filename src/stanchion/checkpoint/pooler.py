"""Decides whether a model pools, and how: by the flags, then its files, then its architecture."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from stanchion.checkpoint.folder import read_json, why_unreadable
from stanchion.checkpoint.sentence import MODES, SentenceFiles, lists_pooling
from stanchion.models import family_of
from stanchion.models.bert import Bert
from stanchion.models.config import ModelConfig
from stanchion.models.pooling import Finish, Pooler
from stanchion.types.errors import StartupError
from stanchion.types.pooling import Mode, PoolingFlags, Task

ACTIVATIONS: dict[str, Finish] = {
    "Identity": "identity",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
}


def read_pooler(folder: Path, values: Mapping[str, Any], flags: PoolingFlags) -> Pooler | None:
    """None for a model that generates. `values` are those of config.json."""
    if (found := family_of(values)) is None:
        return None  # `build_model` refuses it
    family, own_task = found
    is_encoder = issubclass(family, Bert)
    if flags.pools is False and is_encoder:
        raise StartupError("this model is an encoder, and cannot generate; leave --runner out")
    if flags.pools is False:
        return None
    if not (flags.pools or own_task or lists_pooling(folder)):
        if flags != PoolingFlags():
            raise StartupError("--pooler-config is for a model that pools; add --runner pooling")
        return None

    config, files = ModelConfig(values), SentenceFiles.read(folder)
    answers = files.answers or _named_answers(folder, config)
    is_classifier = files.is_cross_encoder or answers or (own_task, files.modes) == ("classify", [])
    task: Task = flags.task or ("classify" if is_classifier else "embed")
    if task == "classify" and answers:
        if is_encoder or not all(0 <= token < config.size("vocab_size") for token in answers):
            raise StartupError(f"this model has no logits for the tokens {answers} to score by")
        labels: tuple[str, ...] = ("LABEL_0",)
    else:
        labels = _labels(config, files) if task == "classify" else ()
    # Newer folders keep their length with the tokenizer alone.
    stated = files.max_length or (_tokenizer_length(folder) if files.modes or is_encoder else None)
    is_on = task == "classify" or files.normalises or not files.modes
    return Pooler(
        task=task,
        max_length=stated,
        lower_case=files.lower_case,
        modes=(flags.mode,) if flags.mode else _modes(files, is_encoder),
        dense=tuple(files.dense),
        answers=tuple(answers),
        labels=labels,
        activation="normalise" if task == "embed" else _activation(config, files, len(labels)),
        use_activation=is_on if flags.use_activation is None else flags.use_activation,
        dimensions=flags.dimensions,
        trained_dimensions=tuple(config.get("matryoshka_dimensions", list, [])),
    )


def _modes(files: SentenceFiles, is_encoder: bool) -> tuple[Mode, ...]:
    if others := [mode for mode in files.modes if mode not in MODES]:
        raise StartupError(f"{others[0]} pooling is not supported; only {', '.join(MODES)} are")
    return tuple(MODES[mode] for mode in files.modes) or ("first" if is_encoder else "last",)


def _labels(config: ModelConfig, files: SentenceFiles) -> tuple[str, ...]:
    named = config.get("id2label", dict, {})
    count = files.dense[-1].outputs if files.dense else len(named) or config.size("num_labels", 2)
    return tuple(str(named.get(str(index), f"LABEL_{index}")) for index in range(count))


def _activation(config: ModelConfig, files: SentenceFiles, labels: int) -> Finish:
    stated = (
        files.activation
        or config.get("sentence_transformers", dict, {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function", str, "")
    )
    if stated:
        if (name := str(stated).rpartition(".")[2]) not in ACTIVATIONS:
            raise StartupError(f"the model's activation {stated} is not supported")
        return ACTIVATIONS[name]
    problem = config.get("problem_type", str, "")
    if problem == "regression":
        return "identity"
    return "sigmoid" if labels == 1 or problem == "multi_label_classification" else "softmax"


def _tokenizer_length(folder: Path) -> int | None:
    """One that knows no limit states a huge one."""
    length = read_json(folder / "tokenizer_config.json", required=False).get("model_max_length")
    return length if type(length) is int and 0 < length < 2**30 else None


def _named_answers(folder: Path, config: ModelConfig) -> list[int]:
    """vLLM's way to make a reranker of a language model: its words for no and for yes."""
    if not (words := config.get("classifier_from_token", list, [])):
        return []
    path = folder / "tokenizer.json"
    try:
        tokenizer = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"cannot read {path}: {why_unreadable(path, error)}") from None
    tokens = [tokenizer.token_to_id(str(word)) for word in reversed(words)]
    if len(tokens) != 2 or None in tokens:
        raise StartupError(f"classifier_from_token must name two tokens, got {words}")
    return [token for token in tokens if token is not None]
