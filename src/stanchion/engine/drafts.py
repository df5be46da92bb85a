"""What a draft's small files decide, before any weights are fetched."""

from dataclasses import replace

from stanchion.checkpoint import hub
from stanchion.checkpoint.config import Values, read_config
from stanchion.checkpoint.drafts import build_draft, identify_draft, naming, text_decoder
from stanchion.checkpoint.formats.methods import Method
from stanchion.checkpoint.quantise import bits_at_load
from stanchion.core.config import DraftCosts
from stanchion.models.eagle import is_eagle3
from stanchion.models.mtp import has_mtp
from stanchion.ops import Model, costs
from stanchion.parallel.drafts import can_lag
from stanchion.text.tokenizer import Tokenizer
from stanchion.text.vocabularies import READERS
from stanchion.types.config import EngineConfig
from stanchion.types.errors import StartupError
from stanchion.types.speculation import DraftChoice, DraftMethod
from stanchion.types.worker import Device, Draft, Identity

COPY_CHANCE = 0.85  # that a quantised copy of the target guesses right, like SmolLM2-360M at int4


class DraftPlan:
    """`repository`, `values` and `target` are the target's."""

    def __init__(
        self,
        choice: DraftChoice,
        config: EngineConfig,
        repository: hub.Repository,
        values: Values,
        target: Model,
    ) -> None:
        self._config, self._target = config, target
        self.repository, self.values = repository, values
        with naming(choice):
            other = _other_repository(choice, config, repository)
            self._is_own = other is None
            if other:
                other.check_kind()
                self.repository = other
                # Past its learned positions it fails, and a split one then restarts the workers.
                length = target.max_length if choice.tensor_size > 1 else None
                self.values = read_config(other.folder, config.max_model_len or length)
            choice = replace(choice, method=choice.method or self._likely_method(choice))
            if choice.tensor_size not in (1, config.tensor_parallel_size):
                raise StartupError("draft_tensor_parallel_size must be 1, or the target's")
            self.method = Method.of(self.values)
            if self._is_own and choice.quantization is None:
                choice = replace(choice, quantization=config.quantization)
            self.bits_at_load = bits_at_load(choice.quantization, self.method.name)
            self.choice, self.model = choice, build_draft(choice, self.values, target)

    def _likely_method(self, choice: DraftChoice) -> DraftMethod:
        if self._is_own and choice.quantization is None and has_mtp(self.values):
            return "mtp"  # as in vLLM, whose recipes name the target as the model
        return "eagle3" if is_eagle3(self.values) else "draft_model"

    @property
    def summary(self) -> str:
        size = f"{costs.parameters(self.model.trace.calls):,} parameters"
        quantisation = self.method.name or self.choice.quantization or "not quantised"
        return f"{self.choice.method}, {self.repository.name}: {size}, {quantisation}"

    def check_tokens(self, target: Tokenizer) -> None:
        """Added tokens may differ, as they do between a base model and those tuned from it."""
        if self._is_own:
            return
        with naming(self.choice):
            if any((self.repository.folder / name).exists() for name in READERS):
                _check_pieces(Tokenizer(self.repository.folder), target)
            elif self.choice.method == "draft_model":  # a head has checked its own size
                _check_size(text_decoder(self.values).vocab_size, self._target.vocab_size)

    def identify(self, target: Identity) -> Draft:
        """Its weights must be here."""
        return identify_draft(self.choice, self.repository.folder, self.values, target)

    def costs(self, device: Device) -> DraftCosts:
        """A guess is bound by the weights that a row meets, and catching up by arithmetic."""
        draft, target, ranks = self.model, self._target, self.choice.tensor_size
        theirs = _bytes_read(target, device.weight_bytes - device.draft_bytes + device.shared_bytes)
        reading = _bytes_read(draft, device.draft_bytes) / theirs
        arithmetic = costs.flops(draft.trace.calls, 0) / costs.flops(target.trace.calls, 0)
        slowness = self._config.tensor_parallel_size / ranks  # a stream meets the stages in turn
        priced = DraftCosts(slowness * reading, slowness * arithmetic * can_lag(draft, ranks))
        is_copy = self._is_own and self.choice.method == "draft_model"
        return replace(priced, first_chance=COPY_CHANCE) if is_copy else priced


def _other_repository(
    choice: DraftChoice, config: EngineConfig, target: hub.Repository
) -> hub.Repository | None:
    """The draft's, unless it is the target's by some name."""
    if choice.model in (None, config.model) and choice.revision is None:
        return None
    found = hub.Repository.find(choice.model or config.model, choice.revision, config.download_dir)
    return None if found.folder.samefile(target.folder) else found


def _check_pieces(own: Tokenizer, target: Tokenizer) -> None:
    added = own.added_tokens.keys() | target.added_tokens.keys()
    for token in range(max(own.size, target.size)):
        if token not in added and own.piece(token) != target.piece(token):
            raise StartupError(
                f"its vocabulary is not the target's: token {token} is "
                f"{own.piece(token)!r}, and not {target.piece(token)!r}"
            )


def _check_size(own: int, target: int) -> None:
    if own != target:
        raise StartupError(
            f"its vocabulary has {own} tokens, and the target's {target}. "
            "It needs its tokenizer beside it, to show that they differ only in padding"
        )


def _bytes_read(model: Model, weight_bytes: int) -> float:
    calls = model.trace.calls
    return weight_bytes * costs.flops(calls, 0) / 2 / costs.parameters(calls)
