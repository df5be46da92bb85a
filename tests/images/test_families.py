"""Each family's pictures against transformers, and under every way of scheduling them."""

import json
import shutil

import pytest

from stanchion import LLM, LoRARequest, SamplingParams
from stanchion.checkpoint.config import read_config
from stanchion.checkpoint.vision import with_vision
from stanchion.engine.plan import LaunchPlan
from stanchion.models.config import ModelConfig
from stanchion.models.towers import build_tower
from stanchion.models.towers.tower import Size, Tile
from stanchion.types.config import EngineConfig
from stanchion.types.errors import StartupError
from tests.support.tiny import STORY, edit_tensors, largest_gap
from tests.support.vision import (
    CLOSE_ID,
    IMAGE_ID,
    OPEN_ID,
    VISION_FAMILIES,
    Reference,
    asking,
    noise,
)

SETTINGS = {"dtype": "float32", "threads": 1, "kv_cache_memory_bytes": 16 << 20}
PARAMS = SamplingParams(
    max_tokens=12,
    temperature=0,
    logprobs=0,
    ignore_eos=True,
    logit_bias=dict.fromkeys([OPEN_ID, IMAGE_ID, CLOSE_ID], -100),
)
CHATS = [
    asking(noise(90, 50), "What is it?"),
    asking(noise(90, 50, seed=1), "What is it?"),  # the same tokens
    asking(STORY, noise(30, 140, seed=2), "or", noise(90, 50), noise(7, 5), "?"),
]
TEXT = asking(STORY)
CRAMPED = {
    "max_num_batched_tokens": 24,
    "block_size": 4,
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1},
}


def replies(llm, chats, **options):
    outputs = [result.outputs[0] for result in llm.chat(chats, PARAMS, use_tqdm=False, **options)]
    return [
        (
            list(o.token_ids),
            [top[t].logprob for t, top in zip(o.token_ids, o.logprobs, strict=True)],
        )
        for o in outputs
    ]


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_pictures_score_as_in_transformers_and_keep_their_bits(vision, name):
    folder = vision(name)
    reference = Reference(name, folder)
    with LLM(folder, enable_prefix_caching=False, **SETTINGS) as llm:
        alone = [replies(llm, chat)[0] for chat in [*CHATS, TEXT]]
        prompts = [result.prompt_token_ids for result in llm.chat(CHATS, PARAMS, use_tqdm=False)]
    for chat, prompt, (tokens, scores) in zip(CHATS, prompts, alone, strict=False):
        inputs = reference.inputs(chat)
        assert prompt == inputs["input_ids"][0].tolist()
        assert largest_gap(scores, reference.scores(inputs, tokens)) < 2e-3
    assert alone[0] != alone[1]

    with LLM(folder, **SETTINGS | CRAMPED) as llm:
        assert replies(llm, [*CHATS, TEXT]) == alone
        assert replies(llm, CHATS) == alone[:3]
        assert llm.chat(CHATS[2], PARAMS, use_tqdm=False)[0].num_cached_tokens > 100
    with LLM(folder, language_model_only=True, **SETTINGS) as llm:
        assert replies(llm, TEXT) == alone[3:]
        with pytest.raises(ValueError, match="must be text"):
            replies(llm, CHATS[0])


@pytest.mark.parametrize("name", ["idefics3", "qwen3-vl", "gemma4-edge"])
def test_pictures_score_as_in_peft_under_an_adapter(vision, name, tmp_path):
    reference = Reference(name, vision(name))
    reference.adapt(tmp_path)
    adapter = LoRARequest("tuned", 1, str(tmp_path))
    with LLM(vision(name), enable_lora=True, **SETTINGS | CRAMPED) as llm:
        base = replies(llm, CHATS)  # whose pages and pictures are then in the caches
        tuned = replies(llm, CHATS, lora_request=adapter)
        mixed = replies(llm, CHATS * 2, lora_request=[adapter] * 3 + [None] * 3)
    assert mixed == tuned + base
    for chat, (tokens, scores), plain in zip(CHATS, tuned, base, strict=True):
        assert largest_gap(scores, reference.scores(reference.inputs(chat), tokens)) < 2e-3
        assert largest_gap(scores, plain[1]) > 0.05


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        (None, 494),
        ({"min_pixels": 4096, "max_pixels": None}, 494),
        ({"min_pixels": 1 << 20}, 972),
        ({"max_pixels": 1 << 22}, 4015),
        ({"size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}}, 11844),
    ],
)
def test_a_cpu_shrinks_a_phones_photo_unless_the_flag_chooses(vision, tmp_path, settings, tokens):
    """With the published size of a patch, and the family's own settings."""
    copy = shutil.copytree(vision("qwen3.5"), tmp_path / "copy")
    config = json.loads((copy / "config.json").read_text())
    config["vision_config"]["patch_size"] = 16
    (copy / "config.json").write_text(json.dumps(config))
    (copy / "preprocessor_config.json").write_text("{}")

    def taken(values):
        tower = build_tower(ModelConfig(values))
        columns, rows = tower.grid(tower.layout(Size(4032, 3024))[0].size)
        return columns * rows, tower.most_tokens

    plan = LaunchPlan(EngineConfig(model=str(copy), device="cpu", mm_processor_kwargs=settings))
    photo, most = taken(plan.values)
    assert photo == tokens and most < 2 * tokens  # the most is all that a request may ask for
    assert taken(with_vision(read_config(copy), copy, {}, is_on_cpu=False))[0] == 11844


def test_a_request_may_ask_for_fewer_tiles_than_the_server_makes_but_not_more(vision):
    with LLM(vision("idefics3"), **SETTINGS) as llm:

        def tokens(**settings):
            chat = asking(noise(200, 100))
            return len(llm.chat(chat, PARAMS, mm_processor_kwargs=settings)[0].prompt_token_ids)

        assert tokens(do_image_splitting=False) < tokens(size={"longest_edge": 60}) < tokens()
        for settings in {"size": {"longest_edge": 130}}, {"do_resize": False}:
            with pytest.raises(ValueError, match="allow it 7"):
                tokens(**settings)


def test_a_split_changes_no_bit(vision):
    """With three stages, the later ones still need the tower's deep-stack rows."""
    with LLM(vision("qwen3-vl"), **SETTINGS) as llm:
        whole = replies(llm, CHATS)
    with LLM(
        vision("qwen3-vl"), tensor_parallel_size=2, pipeline_parallel_size=2, **SETTINGS
    ) as llm:
        assert replies(llm, CHATS) == whole


SIZES = [
    (1, 1),
    (33, 35),
    (34, 34),
    (199, 1),
    (3, 500),
    (100, 68),
    (101, 67),
    (640, 481),
    (57, 911),
]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("idefics3", {}),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"do_resize": False}),
        ("idefics3", {"size": {"longest_edge": 33}}),
        ("qwen3-vl", {}),
        ("qwen3-vl", {"size": {"shortest_edge": 1024, "longest_edge": 1024}}),
        ("gemma4-moe", {}),
        ("gemma4-moe", {"max_soft_tokens": 140}),
    ],
)
def test_any_shape_takes_the_processors_tokens_and_fits_the_tower(vision, name, settings):
    folder = vision(name)
    tower = build_tower(ModelConfig(with_vision(read_config(folder), folder, settings)))
    reference = Reference(name, folder)
    for size in SIZES:
        tiles = [part for part in tower.layout(Size(*size)) if isinstance(part, Tile)]
        tokens = [columns * rows for columns, rows in (tower.grid(tile.size) for tile in tiles)]
        wanted = reference.inputs(asking(noise(*size)), **settings)["input_ids"]
        assert sum(tokens) == (wanted == IMAGE_ID).sum(), size
        assert max(tokens) <= tower.max_tokens


def test_published_layouts_give_the_same_bits(vision, tmp_path):
    """Qwen3-VL's experts are published transposed, and its tower may lack the prefix `model.`."""

    def rearrange(tensors):
        for name in list(tensors):
            tensor = tensors.pop(name)
            is_turned = ".experts." in name
            tensors[name.replace("model.visual", "visual")] = (
                tensor.transpose(1, 2).contiguous() if is_turned else tensor
            )

    copy = shutil.copytree(vision("qwen3-vl-moe"), tmp_path / "copy")
    edit_tensors(copy, rearrange)
    with LLM(copy, **SETTINGS) as one, LLM(vision("qwen3-vl-moe"), **SETTINGS) as other:
        assert replies(one, CHATS[0]) == replies(other, CHATS[0])


def test_a_model_that_was_saved_without_its_tower_serves_text(vision, tmp_path):
    copy = shutil.copytree(vision("qwen3.5"), tmp_path / "copy")
    edit_tensors(copy, lambda tensors: [tensors.pop(n) for n in list(tensors) if "visual" in n])
    with LLM(copy, **SETTINGS) as llm:
        assert replies(llm, TEXT)
        with pytest.raises(ValueError, match="must be text"):
            replies(llm, CHATS[0])


def test_bad_settings_stop_the_start_by_name(vision, tmp_path):
    for settings, cause in [
        ({"mm_processor_kwargs": {"fps": 2}}, "limited to do_resize, max_pixels.*fps"),
        ({"mm_processor_kwargs": {"max_pixels": "many"}}, "max_pixels must be an integer"),
        ({"limit_mm_per_prompt": {"images": 2}}, "images"),
        ({"allowed_local_media_path": tmp_path / "none"}, "must be a folder"),
        ({"allowed_media_domains": ["https://example.com"]}, "must be hosts"),
    ]:
        with pytest.raises(StartupError, match=cause):
            LLM(vision("qwen3.5"), **settings)
    copy = shutil.copytree(vision("qwen3.5"), tmp_path / "copy")
    edit_tensors(copy, lambda tensors: tensors.pop("model.visual.pos_embed.weight"))
    with pytest.raises(StartupError, match=r"lacks the tensor model\.visual\.pos_embed"):
        LLM(copy)


def test_generate_takes_an_image_for_each_placeholder(vision):
    image = noise(90, 50)
    text = "<|im_start|>user\n<image>What is it?<|im_end|>\n<|im_start|>assistant\n"
    with LLM(vision("idefics3"), **SETTINGS) as llm:
        (chatted,) = llm.chat(asking(image, "What is it?"), PARAMS)
        (given,) = llm.generate({"prompt": text, "multi_modal_data": {"image": image}}, PARAMS)
        assert given.outputs == chatted.outputs
        for data, cause in ({"image": [image] * 2}, "for 2 images"), ({"video": []}, "holds video"):
            with pytest.raises(ValueError, match=cause):
                llm.generate({"prompt": text, "multi_modal_data": data})
