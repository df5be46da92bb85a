"""Small random vision models, pictures to show them, and what transformers makes of both."""

import base64
import io
import json
import struct
import zlib

import numpy as np
import peft
import tokenizers
import torch
import transformers
from PIL import Image

from tests.support.families import FAMILIES
from tests.support.tiny import SMALL, VOCAB_SIZE, save_tokenizer

# They take the three ids that the small tokenizer leaves free.
OPEN, IMAGE, CLOSE = "<fake_token_around_image>", "<image>", "<end_of_utterance>"
OPEN_ID, IMAGE_ID, CLOSE_ID = range(VOCAB_SIZE - 3, VOCAB_SIZE)
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.content is string %}"
    "{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ 'SPELLING' if p.type == 'image' else p.text }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
TOWER = {"hidden_size": 48, "intermediate_size": 56, "patch_size": 4, "initializer_range": 0.15}
LAYERS = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 3}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.4]}


def mrope(*sections, **more):
    return {"rope_parameters": {"rope_theta": 100.0, "mrope_section": list(sections), **more}}


def qwen(kind, text, **tower):
    tower |= {"depth": 3, "num_heads": 3, "out_hidden_size": 72, "num_position_embeddings": 36}
    ids = {"vision_start_token_id": OPEN_ID, "vision_end_token_id": CLOSE_ID}
    size = {"shortest_edge": 256, "longest_edge": 6400}
    processor = COLOURS | {"patch_size": 4, "size": size}
    return kind, text, TOWER | tower, ids, ("Qwen2VL", processor)


def gemma(text, **tower):
    tower |= {"num_key_value_heads": 3, "head_dim": 16, "position_embedding_size": 210}
    ids = {"boi_token_id": OPEN_ID, "eoi_token_id": CLOSE_ID}
    processor = {"patch_size": 4, "max_soft_tokens": 70}
    return "gemma4", text, LAYERS | tower, ids, ("Gemma4", processor)


DEEP = {"deepstack_visual_indexes": [0, 1]}
HALF_TURNED = mrope(2, 2, 2, partial_rotary_factor=0.5)
TILES = {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 34}}
# The wrapper's type, the text model's config, the tower's, the wrapper's own, and the processor.
VISION_FAMILIES = {
    "idefics3": (
        *("idefics3", {"model_type": "llama"}, LAYERS | {"image_size": 34}, {"scale_factor": 2}),
        ("Idefics3", COLOURS | TILES),
    ),
    "qwen3-vl": qwen("qwen3_vl", FAMILIES["qwen3"] | mrope(5, 3, 2), **DEEP),
    "qwen3-vl-moe": qwen(
        "qwen3_vl_moe", FAMILIES["qwen3-moe"] | {"head_dim": 20} | mrope(4, 3, 3), **DEEP
    ),
    "qwen3.5": qwen("qwen3_5", FAMILIES["qwen3.5"] | HALF_TURNED),
    "gemma4-edge": gemma(FAMILIES["gemma4-edge"], use_clipped_linears=True),
    "gemma4-moe": gemma(
        FAMILIES["gemma4-moe"] | {"use_bidirectional_attention": "vision"}, standardize=True
    ),
}


def make_vision_checkpoint(name, folder):
    kind, text, tower, own, (processor, settings) = VISION_FAMILIES[name]
    text = {key: value for key, value in (SMALL | text).items() if key != "kind"}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=dict(tower), image_token_id=IMAGE_ID, **own
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for key, tensor in model.state_dict().items():
        if key.endswith(("put_min", "put_max")):
            tensor.copy_((1 + torch.rand(())) * (-1 if key.endswith("min") else 1))
        elif key.endswith(("std_bias", "std_scale", "position_embedding_table")):
            tensor.normal_(0, 4 if key.endswith("bias") else 1)
        elif tensor.ndim == 1 or not tensor.any():
            tensor += 0.1 * torch.randn_like(tensor)
    model.to(torch.bfloat16).save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessorPil")(**settings).save_pretrained(folder)

    spelling = OPEN + IMAGE + CLOSE if kind.startswith("qwen") else IMAGE
    save_tokenizer(folder, TEMPLATE.replace("SPELLING", spelling))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([OPEN, IMAGE, CLOSE])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


class Reference:
    def __init__(self, name, folder):
        self._kind, *_, (processor, _) = VISION_FAMILIES[name]
        load = transformers.AutoModelForImageTextToText.from_pretrained
        self._model = load(folder, dtype=torch.float32)
        self._images = getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained(
            folder
        )
        template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
        self._tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(folder / "tokenizer.json"), chat_template=template
        )

    @torch.no_grad()
    def adapt(self, folder):
        """Gives the text model a random adapter, and saves that."""
        torch.manual_seed(0)
        modules = r".*(text|language)_model.*\.(q|o|down)_proj"
        self._model = peft.get_peft_model(self._model, peft.LoraConfig(target_modules=modules))
        for name, weight in self._model.eval().named_parameters():
            if "lora_B" in name:
                weight.normal_(std=0.1)
        self._model.save_pretrained(folder)

    def inputs(self, messages, **settings):
        """The other families' whole processors need torchvision, so their text is made here."""
        images = [part["image"] for m in messages for part in m["content"] if "image" in part]
        text = self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        if self._kind == "idefics3":
            processor = transformers.Idefics3Processor(self._images, self._tokenizer, 16)
            return dict(processor(text=text, images=[images], return_tensors="pt", **settings))
        inputs = dict(self._images(images, return_tensors="pt", **settings))
        if self._kind == "gemma4":
            runs = [OPEN + IMAGE * n + CLOSE for n in inputs.pop("num_soft_tokens_per_image")]
        else:
            runs = [IMAGE * (int(grid.prod()) // 4) for grid in inputs["image_grid_thw"]]
        text = "".join(map("".join, zip(text.split(IMAGE), [*runs, ""], strict=True)))
        return inputs | {"input_ids": torch.tensor([self._tokenizer.encode(text)])}

    @torch.no_grad()
    def scores(self, inputs, reply):
        """The logprob of each token of a reply."""
        prompt = inputs["input_ids"]
        ids = torch.cat([prompt, torch.tensor([reply])], 1)
        given = inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self._kind != "idefics3":
            given["mm_token_type_ids"] = (ids == IMAGE_ID).int()
        logprobs = self._model(**given).logits[0, prompt.shape[1] - 1 :].log_softmax(-1)
        return logprobs[range(len(reply)), reply].tolist()


def noise(width, height, seed=0):
    """In blotches, so that it is no even grey once it has been shrunk."""
    pixels = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def png_chunk(kind, data):
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def png_of_size(width, height):
    """Only its header is sound."""
    header = png_chunk(b"IHDR", struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", b"") + png_chunk(b"IEND", b"")


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def asking(*parts):
    """A user's message of texts and Pillow images."""
    kinds = ("text" if isinstance(part, str) else "image" for part in parts)
    content = [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]
    return [{"role": "user", "content": content}]
