import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from stanchion import LLM, LoRARequest, SamplingParams
from tests.support.adapters import make_adapter
from tests.support.server import eventually, serve
from tests.support.tiny import edit_tensors, token_ids

REQUEST = {"prompt": token_ids(50), "logprobs": 0, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, (name, rank) in enumerate({"red": 4, "blue": 24, "wide": 32}.items()):
        make_adapter(tiny, root / name, seed, r=rank)
    return root


@pytest.fixture(scope="module")
def adapted(tiny, folders):
    modules = f"red={folders / 'red'}", f'{{"name":"blue","path":"{folders / "blue"}"}}'
    flags = "--served-model-name", "base", "--threads", 1, "--max-loras", 1
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    with serve(tiny, *flags, "--enable-lora", "--lora-modules", *modules, env=env) as server:
        yield server


def load(server, name, path, **more):
    return server.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(path), **more)


def test_adapters_are_listed_as_children_of_the_model(adapted, folders):
    cards = {card["id"]: card for card in adapted.http.get("/v1/models").json()["data"]}
    assert [cards[name]["parent"] for name in ("base", "red", "blue")] == [None, "base", "base"]
    assert adapted.http.get("/v1/models/red").json()["root"] == str(folders / "red")
    assert adapted.status("/v1/models/green") == 404


@pytest.mark.parametrize(
    ("path", "fields", "key"),
    [
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 16}, "choices"),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 16}, "content"),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 16}, "output"),
    ],
)
def test_every_api_picks_the_adapter_by_its_name(adapted, path, fields, key):
    def text(model):
        reply = adapted.ok(path, model=model, temperature=0, **fields)
        assert reply["model"] == model
        return str({name: value for name, value in reply[key][0].items() if name != "id"})

    assert text("base") != text("red") == text("red") != text("blue")


def test_a_name_given_to_new_weights_has_its_own_cache_and_fingerprint(adapted, folders, tmp_path):
    request = REQUEST | {"model": "mine", "cache_salt": "names"}
    assert load(adapted, "mine", shutil.copytree(folders / "red", tmp_path / "red")).is_success
    shutil.rmtree(tmp_path / "red")
    first = adapted.complete(**request)
    assert first["choices"][0] == adapted.choice(**REQUEST, model="red")
    assert "load_inplace" in load(adapted, "mine", folders / "blue").text
    assert load(adapted, "mine", folders / "blue", load_inplace=True).is_success
    second = adapted.complete(**request)
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert second["choices"][0] == adapted.choice(**REQUEST, model="blue")
    assert first["system_fingerprint"] != second["system_fingerprint"]
    assert adapted.post("/v1/unload_lora_adapter", lora_name="mine").is_success
    assert adapted.try_complete(**request).status_code == 404
    assert adapted.post("/v1/unload_lora_adapter", lora_name="mine").status_code == 404


def test_a_bad_adapter_is_refused_and_replaces_nothing(adapted, folders, tiny):
    before = adapted.choice(**REQUEST, model="red")
    for name, path, cause in [
        ("red", folders / "wide", "its rank is 32; --max-lora-rank is 24"),
        ("red", folders / "none", "there is no"),
        ("red", "~nobody-at-all/red", "cannot open the path"),
        ("red", "/" + "a" * 5000, "cannot open the path"),
        ("red", tiny, "has no adapter_config.json"),
        ("base", folders / "red", "a name of the base model"),
    ]:
        reply = load(adapted, name, path, load_inplace=True)
        assert reply.status_code == 400 and cause in reply.text
    assert adapted.choice(**REQUEST, model="red") == before


def test_an_adapter_that_overflows_fails_alone(adapted, folders, tmp_path):
    before = [adapted.choice(**REQUEST, model=name) for name in ("base", "red")]
    huge = shutil.copytree(folders / "red", tmp_path / "huge")
    edit_tensors(huge, lambda tensors: [each.mul_(1e30) for each in tensors.values()])
    assert load(adapted, "huge", huge).is_success
    assert "not finite" in adapted.try_complete(**REQUEST, model="huge").text
    assert [adapted.choice(**REQUEST, model=name) for name in ("base", "red")] == before


def test_adapters_take_turns_at_a_slot_and_outlive_a_worker(adapted):
    requests = [REQUEST | {"model": name, "max_tokens": 900} for name in ("base", "red", "blue")]
    alone = [adapted.choice(**request) for request in requests]
    generated = adapted.metric("vllm:generation_tokens_total")
    with ThreadPoolExecutor(1) as pool:
        together = pool.submit(adapted.choices_at_once, requests * 2)
        eventually(lambda: adapted.metric("vllm:generation_tokens_total") > generated)
        adapted.workers()[0].kill()
        assert together.result() == alone * 2
    eventually(lambda: "Restarting" in adapted.log())


def test_the_routes_exist_only_when_asked_for(server, folders):
    assert load(server, "red", folders / "red").status_code == 404


def test_a_script_gives_each_prompt_its_own_adapter(adapted, tiny, folders):
    red, params = LoRARequest("red", 1, str(folders / "red")), SamplingParams(temperature=0)
    with LLM(tiny, enable_lora=True, threads=1) as llm:
        outputs = llm.generate([REQUEST["prompt"]] * 2, params, lora_request=[red, None])
        with pytest.raises(ValueError, match="its rank is 32"):
            llm.generate("a", lora_request=LoRARequest("red", 1, str(folders / "wide")))
    served = [adapted.choice(**REQUEST, model=name, max_tokens=16) for name in ("red", "base")]
    assert [output.outputs[0].text for output in outputs] == [choice["text"] for choice in served]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_experts_and_heads_need_their_slots_asked_for_only_where_those_are_fixed(
    family, tmp_path, backend, caplog
):
    base, ids = family("deepseek-v3")[0], token_ids(9)
    heads = make_adapter(base, tmp_path / "heads", target_modules=["kv_b_proj"])
    both = make_adapter(base, tmp_path / "both", target_modules="all-linear")
    settings = {"backend": backend, "device": "cpu", "dtype": "float32", "threads": 1}
    settings |= {"max_model_len": 32, "lora_modules": [f"heads={tmp_path / 'heads'}"]}

    def scores(llm, name):
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        lora = LoRARequest(name, 1, tmp_path / name)
        (out,) = llm.generate({"prompt_token_ids": ids}, params, lora_request=lora)
        return [row[i].logprob for row, i in zip(out.prompt_logprobs[1:], ids[1:], strict=True)]

    if backend == "torch":
        with LLM(base, **settings) as llm:
            with pytest.raises(ValueError, match="start with --lora-target-modules experts kv_b"):
                scores(llm, "both")
            assert scores(llm, "heads") == pytest.approx(heads(ids), abs=2e-3)
        settings["lora_target_modules"] = ["qkv_proj", "self_attn.o_proj", "experts", "expert"]
    with LLM(base, **settings) as llm:
        assert scores(llm, "both") == pytest.approx(both(ids), abs=2e-3)
    unmatched = [record.args for record in caplog.records if "is no module" in record.message]
    assert unmatched == [("expert",)] * (backend == "torch")
