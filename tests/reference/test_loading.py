"""What is measured is what the user saved: its logits are held against the model in memory."""

import shutil

import pytest
import torch
from peft import IA3Config, PromptTuningConfig
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from geoalloc import load_run
from geoalloc.errors import UserError
from geoalloc.export import export as export_run
from geoalloc.exporting.settings import ExportConfig
from geoalloc.reference.loading import loaded, require_loadable
from tests.reference.checkpoints import (
    BIAS,
    MERGE,
    adapted,
    assert_loads_as,
    edit_config,
    edit_weights,
    logits,
    pruned,
    saved,
)
from tests.references import FAMILIES, VOCAB, save_reference, tiny_model
from tests.resolved import calibration_of, diagnosis_of, ensure_profile, reference_of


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
    require_loadable(reference_of(config))
    assert_loads_as(config, tiny_model())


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
        require_loadable(reference_of(configure(folder)))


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


def weights_of(config):
    with loaded(reference_of(config)) as (model, _):
        return {name: weight.clone() for name, weight in model.state_dict().items()}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_loads_from_a_folder_and_is_freed(tmp_path, configure, family):
    config = configure(save_reference(tmp_path / family, family))
    ids = torch.arange(20)[None]
    with loaded(reference_of(config)) as (model, _):
        torch.testing.assert_close(
            model(ids).logits, tiny_model(family)(ids).logits, atol=1e-2, rtol=0
        )
        assert (model.config._attn_implementation == "eager") == (family == "gemma2")
    assert model.device.type == "meta"


@pytest.mark.slow
def test_a_saved_run_loads_at_its_own_widths(toy, configure, tmp_path):
    run = toy.train("allocation=manual", "allocation.widths=[128,48,16]")
    model, saved = load_run(run.folder), tmp_path / "compact"
    model.save_pretrained(saved)
    with pytest.raises(UserError, match=r"holds no tokenizer\.json\. Save the run's"):
        reference_of(configure(saved))
    AutoTokenizer.from_pretrained(run.folder).save_pretrained(saved)
    assert reference_of(configure(saved)).label == "compact"
    torch.testing.assert_close(weights_of(configure(saved)), model.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_an_exports_padding_is_never_counted(toy, configure, tmp_path):
    def exported(*widths):
        run = toy.train("allocation=manual", f"allocation.widths={list(widths)}")
        export_run(ExportConfig(run=str(run.folder), out=str(out := tmp_path / str(widths[0]))))
        return configure(out, "calibrate.sequences=4", "diagnose.sequences=2", "diagnose.sets=0")

    padded = exported(128, 48, 16)
    with pytest.raises(UserError, match=r"layer 2 is padded .* 48 neurons.* run folder"):
        calibration_of(padded).ensure()
    # The rank is at most the model's width, 32, so only the narrower layer's is overstated.
    with pytest.raises(UserError, match=r"layer 3 is padded .* 16 neurons.* run folder"):
        diagnosis_of(padded).ensure()
    assert [row.width for row in calibration_of(exported(64, 64, 64)).ensure().layers] == [64] * 3


def test_weights_that_would_be_left_random_are_refused(folder, configure):
    weights = load_file(folder / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.up_proj\.weight is missing"):
        weights_of(configure(folder))
    edit_config(save_reference(folder), intermediate_size=40)
    with pytest.raises(UserError, match=r"another shape \(9 in all\)"):
        weights_of(configure(folder))
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="Cannot load"):
        weights_of(configure(folder))


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True])
def test_pickles_load_only_when_asked(folder, configure, hub, remote):
    weights = tiny_model().state_dict()
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")
    source = "owner/name" if remote else folder
    with pytest.raises(UserError, match=r"reference\.allow_pickle=true"):
        weights_of(configure(source))
    torch.testing.assert_close(
        weights_of(configure(source, "reference.allow_pickle=true")), weights
    )


def test_remote_code_is_not_run(folder, configure, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(UserError, match=r"reference\.trust_remote_code=true"):
        weights_of(configure(folder))
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "gemma2"])
def test_a_folder_without_a_tokenizer_says_so_before_any_text_is_read(tmp_path, configure, family):
    tiny_model(family).save_pretrained(tmp_path / "bare")
    config = configure(tmp_path / "bare")
    with pytest.raises(UserError, match="bare has a missing or damaged tokenizer"):
        ensure_profile(config)
    assert not (config.root_path / "text").exists()


@pytest.mark.slow
@pytest.mark.parametrize("repo", ["owner/name", "deepseek-ai/deepseek-coder-tiny"])
def test_the_tokenizer_is_the_one_that_transformers_gives_for_the_id(hub, configure, repo):
    save_reference(hub.folder, "gpt2")
    (hub.folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    with loaded(reference_of(configure(repo))) as (_, tokenizer):
        assert type(tokenizer) is type(AutoTokenizer.from_pretrained(repo))
        assert (type(tokenizer).__name__ == "GPT2Tokenizer") == (repo == "owner/name")
