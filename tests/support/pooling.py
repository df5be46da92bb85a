"""Small random pooling models, saved by transformers and sentence-transformers."""

import string

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.tiny import SMALL, STORY, edit_json, save_tokenizer

TEXTS = ["A", "", "The Ferry left <pad> at DAWN.", "Crème brûlée, 東京 🙂", STORY]
SETTINGS = SMALL | {"max_position_embeddings": 400, "initializer_range": 0.1}


def _word_pieces():
    letters = string.ascii_letters + ".,"
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    return transformers.BertTokenizer({p: i for i, p in enumerate(pieces)}, do_lower_case=False)


def _bytes():
    from tokenizers.pre_tokenizers import ByteLevel

    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
    return transformers.RobertaTokenizer({p: i for i, p in enumerate(pieces)}, [])


def make_backbone(folder, kind, head="AutoModel", **overrides):
    torch.manual_seed(0)
    settings = SETTINGS | overrides
    if kind in ("bert", "roberta", "xlm-roberta"):
        tokenizer = _word_pieces() if kind == "bert" else _bytes()
        tokenizer.save_pretrained(folder)
        settings |= {
            "pad_token_id": tokenizer.pad_token_id,
            "type_vocab_size": 1 + (kind == "bert"),
        }
        del settings["num_key_value_heads"]
    else:
        folder.mkdir(exist_ok=True)
        save_tokenizer(folder, chat_template=None)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = getattr(transformers, head).from_config(config)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:  # ones and zeros would hide mistakes
            tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return folder


def make_embedder(folder, kind, mode, dense=(), normalise=True, do_lower_case=False, **overrides):
    backbone = make_backbone(folder / "backbone", kind, **overrides)
    first = modules.Transformer(str(backbone), max_seq_length=200)
    first.tokenizer.pad_token = first.tokenizer.pad_token or first.tokenizer.eos_token
    stack = [first, modules.Pooling(SETTINGS["hidden_size"], mode)]
    for width, options in dense:
        stack.append(modules.Dense(stack[-1].get_embedding_dimension(), width, **options))
    stack += [modules.Normalize()] * normalise
    SentenceTransformer(modules=stack).save(str(folder / "model"), create_model_card=False)
    edit_json(folder / "model/sentence_bert_config.json", do_lower_case=do_lower_case)
    return folder / "model"
