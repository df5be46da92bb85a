"""Small random checkpoints, and scores for them from transformers."""

import json
import random

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

VOCAB_SIZE = 333  # no multiple of any vector width
EOS = 2
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
STORY = (
    "The ferry left the island at dawn, and the gulls followed it across the grey water. "
    "On deck a girl counted the buoys while her father read the paper. "
)
SMALL = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,  # large enough that a wrong position or mask moves the scores
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}


def token_ids(count, seed=0):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=count)


def save_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    """Every byte, and a few merges."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 3,  # real models also have more ids than tokens
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([STORY], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": SPECIAL_TOKENS[EOS], "chat_template": chat_template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def make_checkpoint(folder, kind="llama", dtype=torch.bfloat16, shard_size="1GB", **overrides):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(SMALL | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        # Norms start at one, biases at zero and some routers empty, which would hide mistakes.
        if tensor.ndim == 1 or name.endswith("_bias") or not tensor.any():
            tensor += 0.1 * torch.randn_like(tensor)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return folder


def edit_json(path, **changes):
    """A value of None removes its key."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not None}))


def edit_tensors(folder, change):
    (path,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


@torch.no_grad()
def reference_logprobs(folder, ids):
    """Row i holds the logprob of each token after ids[: i + 1]."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def reference_scores(folder, ids):
    """The logprob of each token after the first."""
    return reference_logprobs(folder, ids)[range(len(ids) - 1), ids[1:]].tolist()


def largest_gap(got, wanted):
    return max(abs(a - b) for a, b in zip(got, wanted, strict=True))
