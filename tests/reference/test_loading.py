"""What is measured is what the user saved: its logits are held against the model in memory."""

import json
import shutil

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from geoalloc import load_run
from geoalloc.errors import UserError
from tests.reference.test_source import edit_config
from tests.references import VOCAB, save_reference, tiny_model, tiny_tokenizer
from tests.resolved import ensure_profile, reference_of

MERGE = "reference.merge_adapter=true"
IDS = torch.arange(2, 22)[None]
BIAS = "model.layers.1.mlp.down_proj.bias"


def logits(config):
    with reference_of(config).loaded() as (model, _), torch.no_grad():
        return model(IDS).logits


def assert_loads_as(config, model):
    torch.testing.assert_close(logits(config), model.eval()(IDS).logits, atol=1e-4, rtol=0)


def edit_weights(folder, changes, file="model.safetensors"):
    """None removes a tensor."""
    weights = {k: v for k, v in (load_file(folder / file) | changes).items() if v is not None}
    save_file(weights, folder / file, metadata={"format": "pt"})


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value"),
    [
        (BIAS, torch.ones(32)),
        ("model.layers.0.mlp.up_proj.weight_scale", torch.ones(1)),
        ("model.layers.0.mlp.up_proj.weight_mask", torch.zeros(48, 32)),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", torch.ones(2, 32)),
        ("model.layers.3.mlp.up_proj.weight", torch.ones(48, 32)),
        ("model.layers.0.mlp.up_proj.weight", torch.ones(48, 32, dtype=torch.int8)),
        ("lm_head.bias", torch.ones(VOCAB)),
    ],
)
def test_a_tensor_that_would_be_dropped_or_misread_is_named(folder, configure, name, value):
    edit_weights(folder, {name: value})
    with pytest.raises(UserError, match=name):
        logits(configure(folder))


def test_tensors_that_change_nothing_pass(folder, configure):
    idle = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.rotary_emb.cos_cached",
        "model.layers.3.eh_proj.weight",
        "model.mtp_layers.0.input_proj.weight",
        "model.vision_tower.encoder.layers.1.mlp.down_proj.bias",
        "v_head.summary.weight",
        "reward_head.weight",
    ]
    edit_weights(folder, {name: torch.ones(8) for name in idle} | {BIAS: torch.zeros(32)})
    edit_config(folder, num_nextn_predict_layers=1)
    assert_loads_as(configure(folder), tiny_model())


def test_a_head_that_the_config_calls_tied_is_kept(folder, configure):
    edit_config(folder, tie_word_embeddings=True)
    assert_loads_as(configure(folder), tiny_model())


@pytest.mark.slow
def test_a_model_without_a_head_has_a_profile_and_no_loss(folder, configure, tmp_path):
    headless = configure(saved(tiny_model().model, tmp_path / "base"))
    assert ensure_profile(headless).work == ensure_profile(configure(folder)).work
    with pytest.raises(UserError, match="has no output layer"):
        logits(headless)


def test_a_quantiser_that_is_not_installed_is_named(folder, configure):
    edit_config(folder, quantization_config={"quant_method": "awq", "bits": 4})
    with pytest.raises(UserError, match=r"(?i)Cannot load .*awq"):
        logits(configure(folder))


OWN_CODE = {
    "settings.py": "from transformers import LlamaConfig\n"
    "class Config(LlamaConfig): model_type = 'trusted'",
    "network.py": "from transformers import LlamaForCausalLM\nfrom .settings import Config\n"
    "class Model(LlamaForCausalLM): config_class = Config",
}


@pytest.mark.slow
def test_a_hub_models_own_code_runs_once_trusted(hub, folder, configure, tmp_path, monkeypatch):
    for module in ("transformers.dynamic_module_utils", "transformers.utils"):
        monkeypatch.setattr(f"{module}.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    for name, code in OWN_CODE.items():
        (folder / name).write_text(code)
    classes = {"AutoConfig": "settings.Config", "AutoModelForCausalLM": "network.Model"}
    edit_config(folder, model_type="trusted", auto_map=classes)
    config = configure("owner/name", "reference.trust_remote_code=true")
    reference_of(config).check()
    assert_loads_as(config, tiny_model())


def pruned(family, widths, **options):
    model = tiny_model(family, **options)
    for name, parameter in model.named_parameters():
        if 48 in parameter.shape or (96 in parameter.shape and "gate_up" in name):
            width = widths[int(next(part for part in name.split(".") if part.isdigit()))]
            axis = next(axis for axis, size in enumerate(parameter.shape) if size in (48, 96))
            kept = parameter.shape[axis] // 48 * width
            parameter.data = parameter.data.narrow(axis, 0, kept).contiguous()
    for module in model.modules():
        if hasattr(module, "nf"):
            module.nf = len(module.bias)
        elif isinstance(module, torch.nn.Linear):
            module.out_features, module.in_features = module.weight.shape
    return model


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3", "gpt_neox"])
def test_a_pruned_model_loads_at_its_own_widths(family, configure, tmp_path):
    model = pruned(family, [48, 20, 1])
    assert_loads_as(configure(saved(model, tmp_path / "model", max_shard_size="40KB")), model)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["folder", "hub", "beside an adapter"])
def test_the_weights_that_the_config_names_are_the_ones_read(folder, configure, hub, place):
    model = pruned("llama", [48, 20, 8])
    save_file(model.state_dict(), folder / "mine.safetensors", metadata={"format": "pt"})
    edit_config(folder, transformers_weights="mine.safetensors")
    if place == "beside an adapter":
        (folder / "model.safetensors").unlink()
        model = adapted(model, folder, "/absent/base")
    assert_loads_as(configure("owner/name" if place == "hub" else folder, MERGE), model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["absent.safetensors", "other/model.safetensors"])
def test_named_weights_that_are_not_beside_the_config_are_refused(folder, configure, name):
    edit_config(folder, transformers_weights=name)
    with pytest.raises(UserError, match=name):
        reference_of(configure(folder)).check()


@pytest.mark.slow
def test_a_pruners_list_of_widths_is_measured(configure, tmp_path):
    model = pruned("llama", [40, 20, 8], mlp_bias=True)
    edit_config(folder := saved(model, tmp_path / "model"), intermediate_size=[40, 20, 8])
    assert_loads_as(configure(folder), model)
    assert len(ensure_profile(configure(folder)).dimension) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp.up_proj.weight", "self_attn.q_proj.weight"])
def test_a_lone_tensor_of_another_shape_is_no_pruning(folder, configure, name):
    edit_weights(folder, {f"model.layers.1.{name}": torch.ones(1, 32)})
    with pytest.raises(UserError, match=f"{name} is missing or has another shape"):
        logits(configure(folder))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "text"), [("gemma3", "gemma3"), ("llava", "llama")])
def test_a_multimodal_checkpoint_loads_with_its_text_tower(family, text, configure, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 2}
    text_config = tiny_model(text).config.to_dict()
    config = AutoConfig.for_model(family, text_config=text_config, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config)
    down = model.model.language_model.layers[1].mlp
    for linear, axis in ((down.gate_proj, 0), (down.up_proj, 0), (down.down_proj, 1)):
        linear.weight.data = linear.weight.data.narrow(axis, 0, 20).contiguous()
    folder = saved(model, tmp_path / "model")
    assert_loads_as(configure(folder), model)
    tower = [name for name in load_file(folder / "model.safetensors") if "vision" in name]
    edit_weights(folder, dict.fromkeys(tower))
    assert tower
    assert_loads_as(configure(folder), model)


def adapted(model, folder, base=None, kind=None, **options):
    """Save an adapter of `model` that changes it, and return the unmerged model."""
    torch.manual_seed(0)
    lora = {"r": 2, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    wrapped = get_peft_model(model, kind or LoraConfig(**lora | options))
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    wrapped.save_pretrained(folder, save_embedding_layers=model.config.vocab_size == VOCAB + 8)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": base}))
    return wrapped


IA3 = IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dora": True},
        {"kind": IA3},
        {"modules_to_save": ["norm", "lm_head"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
    ],
)
def test_an_adapter_beside_its_base_is_merged(configure, tmp_path, options):
    folder = save_reference(tmp_path / "model", tie_word_embeddings=True)
    model = adapted(tiny_model(tie_word_embeddings=True), folder, "absent/base", **options)
    assert_loads_as(configure(folder, MERGE), model)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["folder", "hub"])
def test_weights_that_include_their_adapter_do_not_get_it_twice(folder, configure, hub, place):
    saved(model := adapted(tiny_model(), folder).merge_and_unload(), folder)
    source = "owner/name" if place == "hub" else folder
    with pytest.raises(UserError, match=r"reference\.merge_adapter=false"):
        ensure_profile(configure(source))
    as_saved = configure(source, "reference.merge_adapter=false")
    assert_loads_as(as_saved, model)
    assert ensure_profile(as_saved).work != ensure_profile(configure(source, MERGE)).work


@pytest.mark.slow
def test_an_adapters_profile_is_that_of_the_merged_model(folder, configure, tmp_path):
    base = ensure_profile(configure(folder))
    merged = saved(adapted(tiny_model(), folder).merge_and_unload(), tmp_path / "merged")
    work = ensure_profile(configure(folder, MERGE)).work
    assert work == ensure_profile(configure(merged)).work != base.work


@pytest.mark.slow
def test_an_adapter_of_a_run_is_merged_once(toy, configure):
    folder = toy.train("allocation=manual", "allocation.widths=[128,48,16]").folder
    model = adapted(load_run(folder), folder)
    assert_loads_as(configure(folder, MERGE), model)


@pytest.mark.slow
def test_an_adapter_counts_by_its_settings_and_by_its_base(folder, configure, tmp_path):
    model = adapted(tiny_model(), adapter := tmp_path / "adapter", "../model")
    assert_loads_as(configure(adapter), model)
    revisions = [reference_of(configure(adapter)).revision]
    adapted(tiny_model(), adapter, "../model", lora_alpha=3)
    revisions.append(reference_of(configure(adapter)).revision)
    save_reference(folder, seed=1)
    assert len({*revisions, reference_of(configure(adapter)).revision}) == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_may_add_tokens(folder, configure, tmp_path):
    (model := tiny_model()).resize_token_embeddings(VOCAB + 8, mean_resizing=False)
    model = adapted(model, adapter := tmp_path / "adapter", str(folder))
    assert_loads_as(configure(adapter), model)


@pytest.mark.slow
def test_an_adapter_on_the_hub_is_merged_purged_and_then_needs_no_network(hub, configure, tmp_path):
    hub.repos["owner/lora"] = tmp_path / "adapter"
    model = adapted(tiny_model(), tmp_path / "adapter", "owner/name")
    config = configure("owner/lora", "reference.purge=true")
    assert_loads_as(config, model)
    profile = ensure_profile(config)
    assert not list(hub.cache.glob("models--*"))
    hub.requests.clear()
    assert ensure_profile(config) == profile and not hub.requests


@pytest.mark.slow
def test_an_adapter_that_cannot_be_merged_whole_is_refused(folder, configure, tmp_path):
    def refused(message, base=str(folder), change=lambda: None, **options):
        shutil.rmtree(adapter, ignore_errors=True)
        adapted(tiny_model(), adapter, base, **options)
        change()
        with pytest.raises(UserError, match=message):
            logits(configure(adapter))

    def weights(changes):
        return lambda: edit_weights(adapter, changes, "adapter_model.safetensors")

    adapter, name = (
        tmp_path / "adapter",
        "base_model.model.model.layers.{}.mlp.down_proj.lora_B.weight",
    )
    refused("names no base model", None)
    refused("needs its base.*does not exist", "/absent/base")
    refused("holds an adapter too", str(adapter))
    refused("learnt prompt", kind=PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    refused(r"layers\.1\.mlp", change=weights({name.format(1): None}))
    refused(r"layers\.7\.mlp", change=weights({name.format(7): torch.ones(32, 2)}))
    refused("Cannot merge.*size mismatch", change=weights({name.format(1): torch.ones(9, 2)}))
    shutil.copy(adapter / "adapter_model.safetensors", folder)
    with pytest.raises(UserError, match=r"but not its adapter_config\.json"):
        logits(configure(folder))
