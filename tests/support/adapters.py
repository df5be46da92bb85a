"""Random LoRA adapters, written and scored by PEFT."""

import peft
import torch
import transformers


class SeparateExperts(torch.nn.ModuleList):
    """A module for each projection of each expert, as transformers 4 had."""

    def __init__(self, fused, names):
        def linear(weight):
            module = torch.nn.Linear(*weight.shape[::-1], bias=False)
            module.weight.copy_(weight)
            return module

        super().__init__(
            torch.nn.ModuleDict(zip(names, map(linear, (*gate_up.chunk(2), down)), strict=True))
            for gate_up, down in zip(fused.gate_up_proj, fused.down_proj, strict=True)
        )

    def forward(self, x, chosen, weights):
        each = [down(gate(x).sigmoid() * gate(x) * up(x)) for gate, up, down in map(_parts, self)]
        return (torch.stack(each)[chosen, torch.arange(len(x))[:, None]] * weights[..., None]).sum(
            1
        )


def _parts(expert):
    return expert.values()


@torch.no_grad()
def make_adapter(base, folder, seed=0, separate=None, turned=False, oracle=None, **settings):
    """Returns a function that gives PEFT's logprob of each token after the first.

    `separate` names the modules to take fused experts apart into. With `turned`, PEFT mistakes
    which way fused experts lie, as it did before 0.19.1. `oracle` scores ids in the model's place.
    """
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    fused = {name: each for name, each in model.named_modules() if name.endswith(".experts")}
    for name, experts in fused.items():
        experts.is_transposed ^= turned
        if separate:
            model.set_submodule(name, SeparateExperts(experts, separate))
    settings = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    for experts in fused.values():
        experts.is_transposed ^= turned
    for name, weight in model.named_parameters():
        if "lora_B" in name or "lora_embedding" in name:
            weight.normal_(std=0.1)
    model.save_pretrained(folder)

    @torch.no_grad()
    def scores(ids):
        if oracle:
            return oracle(model.get_base_model(), ids)
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        return logprobs[range(len(ids) - 1), ids[1:]].tolist()

    return scores
