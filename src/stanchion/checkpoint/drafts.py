"""Builds the model or head that drafts for a target, and finds its weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from stanchion.checkpoint.config import Values
from stanchion.checkpoint.formats.methods import Method
from stanchion.checkpoint.identity import identify, open_tensors, pin
from stanchion.checkpoint.names import HEAD, embedding_of, module_names, plain_name
from stanchion.checkpoint.padding import PaddedWeights
from stanchion.checkpoint.tensors import Expected, Tensor, Tensors
from stanchion.checkpoint.weights import StoredWeights
from stanchion.models import build_model
from stanchion.models.config import ModelConfig
from stanchion.models.decoder import Decoder
from stanchion.models.eagle import Eagle3
from stanchion.models.mtp import Mtp
from stanchion.models.towers.tower import VISION
from stanchion.ops import Model
from stanchion.types.errors import StartupError
from stanchion.types.speculation import DraftChoice
from stanchion.types.worker import Draft, Identity


@contextmanager
def naming(choice: DraftChoice) -> Iterator[None]:
    """Keeps a draft's fault from being taken for the target's."""
    try:
        yield
    except StartupError as error:
        name = choice.model or f"for the speculative method {choice.method}"
        use = " as an MTP head" if choice.model and choice.method == "mtp" else ""
        raise StartupError(f"the draft {name} cannot be used{use}: {error}") from None


def build_draft(
    choice: DraftChoice, values: Values, target: Model, vocabulary: Sequence[int] = ()
) -> Model:
    """From the draft's config. It sees no pictures, and reads their placeholders as text."""
    if not isinstance(target, Decoder):
        raise StartupError("the target generates no tokens")
    draft: Model
    if choice.method == "eagle3":
        draft = Eagle3(target, ModelConfig(values), vocabulary)
    elif choice.method == "mtp":
        draft = Mtp(target, text_decoder(values))
    else:
        draft = text_decoder(values | {"vocab_size": target.vocab_size})
    _ = draft.trace  # tracing checks the config
    return draft


def text_decoder(values: Values) -> Decoder:
    model = build_model({key: value for key, value in values.items() if key != VISION})
    if not isinstance(model, Decoder):
        raise StartupError("it generates no tokens")
    return model


def identify_draft(choice: DraftChoice, folder: Path, values: Values, target: Identity) -> Draft:
    """Refuses files that do not fit their config, or the target."""
    with naming(choice):
        if str(folder) == target.folder:
            draft = Draft(choice, target)
        else:
            draft = Draft(choice, (pin if choice.method == "eagle3" else identify)(folder, values))
        _open(draft, target, build_model(target.config))[1].check()
    return draft


def open_draft(draft: Draft, identity: Identity, target: Model) -> tuple[Model, StoredWeights]:
    """`identity` is the target's."""
    with naming(draft.choice):
        return _open(draft, identity, target)


def _open(draft: Draft, identity: Identity, target: Model) -> tuple[Model, StoredWeights]:
    choice, values, tensors = draft.choice, draft.model.config, open_tensors(draft.model)
    model, method = build_draft(choice, values, target), Method.of(values)
    if isinstance(model, Decoder):
        return model, PaddedWeights(tensors, text_decoder(values), method, choice.quantization)
    if isinstance(model, Eagle3):
        tensors = {_eagle_name(name): tensor for name, tensor in tensors.items()}
        if model.vocabulary:
            model = build_draft(choice, values, target, _target_ids(tensors, model))
        tensors |= _borrowed(tensors, identity, target)
    return model, StoredWeights(tensors, model, method, choice.quantization)


def _eagle_name(published: str) -> str:
    name = plain_name(published).removeprefix("model.").replace("midlayer.", "layers.0.")
    return name if name.startswith(HEAD) else f"model.{name}"


def _target_ids(tensors: Tensors, head: Eagle3) -> list[int]:
    """`d2t` holds each one's distance from the draft's own id."""
    if fault := Expected((head.outputs,), ("I32", "I64")).fault("d2t", tensors.get("model.d2t")):
        raise StartupError(fault)
    ids = tensors["model.d2t"].read().ravel() + np.arange(head.outputs)
    if not 0 <= ids.min() <= ids.max() < head.vocab_size:
        raise StartupError("the tensor d2t names a token outside the vocabulary")
    return list(map(int, ids))


def _borrowed(own: Tensors, identity: Identity, target: Model) -> dict[str, Tensor]:
    """The target's embedding and output layer, where a head was saved without them."""
    tensors = StoredWeights(open_tensors(identity), target, Method.of(identity.config)).tensors
    embedding = embedding_of(target)
    output = HEAD if HEAD in module_names(target) else embedding
    return {
        module + name.removeprefix(source): tensor
        for module, source in {Decoder.embedding_name: embedding, HEAD: output}.items()
        if not any(name.startswith(f"{module}.") for name in own)
        for name, tensor in tensors.items()
        if name.startswith(f"{source}.")
    }
