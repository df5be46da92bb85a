import json

import pytest
import tokenizers

from stanchion.checkpoint.hub import model_folder
from stanchion.text.tokenizer import Tokenizer
from tests.support.tiny import REAL_MODEL, STORY, save_tokenizer


@pytest.fixture(scope="session")
def real_folder():
    return model_folder(REAL_MODEL, None, None)


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(folder)


@pytest.fixture
def sentencepiece_folder(tmp_path):
    """A tokenizer laid out as Llama 2's: spaces as ▁, a fallback to bytes, and a BOS."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trained.train_from_iterator([STORY], tokenizers.trainers.BpeTrainer(show_progress=False))
    model = json.loads(trained.to_str())["model"]
    special = ["<unk>", "<s>", "</s>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab, merges = {piece: i for i, piece in enumerate(pieces)}, list(map(tuple, model["merges"]))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, byte_fallback=True))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    return tmp_path
