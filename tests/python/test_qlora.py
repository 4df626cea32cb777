"""A frozen base in 4 bits, against bitsandbytes and PEFT."""

import copy

import bitsandbytes.functional as bnb
import peft
import pytest
import safetensors.torch
import tiny_models as tiny
import transformers
from commands import metrics
from support import Net, assert_alike, bits, ranks, start, train, trained_plainly

LORA = peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear")


def round_as_bitsandbytes(model, names):
    for name, weight in model.named_parameters():
        if names(name):
            weight.data = bnb.dequantize_4bit(*bnb.quantize_4bit(weight.data, quant_type="nf4"))
    return model


def is_base(name):
    return "_proj" in name and "lora_" not in name


def with_adapter(base, folder):
    model = peft.get_peft_model(base, copy.deepcopy(LORA))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    return model


def save_in_4_bits(source, folder, **settings):
    """Returns the model that it holds, in fp32."""
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    packed = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, device_map="cpu"
    )
    packed.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    plain = tiny.load(source)
    for name, weight in packed.named_parameters():
        if is_base(name):
            plain.get_parameter(name).data = bnb.dequantize_4bit(weight.data, weight.quant_state)
    return plain


@pytest.mark.parametrize("stage", [1, 3])
@ranks()
def test_a_scripts_frozen_layers_have_bitsandbytes_numbers(stage):
    model = Net()
    for block in model.blocks:
        block.mlp[0].weight.requires_grad_(False)
    rounded = round_as_bitsandbytes(copy.deepcopy(model), lambda name: name.endswith("0.weight"))
    engine = start(model, stage, zerod={"quantize": "nf4"})
    assert bits(model) == bits(rounded)
    assert_alike(train(engine).module, trained_plainly(rounded))


@pytest.mark.parametrize("kind", ["llama", pytest.param("phi3", marks=pytest.mark.slow)])
def test_qlora_has_pefts_losses_and_its_adapter_loads_there(kind, tmp_path):
    base, out, rows = tmp_path / "base", tmp_path / "out", tiny.ragged_rows()
    rounded = round_as_bitsandbytes(tiny.save_model(kind, base), is_base)
    model = with_adapter(copy.deepcopy(rounded), tmp_path / "adapter")
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    tiny.train(base, data, out, "--adapter", tmp_path / "adapter", "--stage=3", "--quantize=nf4")
    losses = [line["loss"] for line in metrics(out)]
    assert losses == pytest.approx(tiny.reference_losses(model, rows), abs=1e-5)

    expected = pytest.approx(tiny.mean_loss(model, rows).item(), abs=1e-5)
    assert (
        tiny.mean_loss(peft.PeftModel.from_pretrained(rounded, out / "adapter"), rows).item()
        == expected
    )
    assert tiny.evaluate(base, data, "--adapter", out / "adapter", "--quantize=nf4") == expected
    merged = peft.PeftModel.from_pretrained(tiny.load(base), out / "adapter").merge_and_unload()
    tiny.assert_same_weights(tiny.load(out / "model"), merged)


@pytest.mark.parametrize(("kind", "double"), [("nf4", True), ("fp4", False)])
def test_a_base_that_bitsandbytes_saved_is_trained_as_it_is(kind, double, tmp_path):
    base, out, rows = tmp_path / "base", tmp_path / "out", tiny.ragged_rows()
    tiny.save_model("llama", tmp_path / "source")
    plain = save_in_4_bits(
        tmp_path / "source", base, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double
    )
    plain.name_or_path = str(base)
    model = with_adapter(plain, tmp_path / "adapter")
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    tiny.train(base, data, out, "--adapter", tmp_path / "adapter")
    losses = [line["loss"] for line in metrics(out)]
    assert losses == pytest.approx(tiny.reference_losses(model, rows), abs=1e-5)
    assert ('"nf4"' in (out / "job.json").read_text()) == (kind == "nf4")
    tiny.assert_same_weights(tiny.load(out / "model"), model.merge_and_unload())


def test_what_cannot_be_quantized_or_read_is_refused_by_name(tmp_path):
    base, data = tmp_path / "base", tiny.write_rows(tmp_path / "rows.jsonl", tiny.ragged_rows())
    tiny.save_model("llama", tmp_path / "source")
    save_in_4_bits(tmp_path / "source", base, bnb_4bit_use_double_quant=True)
    assert (
        "--lora-rank" in tiny.train(base, data, tmp_path / "out", "--quantize=nf4", status=2).stderr
    )
    tensors = safetensors.torch.load_file(base / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    for part in (
        "absmax",
        "quant_map",
        "nested_absmax",
        "nested_quant_map",
        "quant_state.bitsandbytes__fp4",
    ):
        name = f"model.layers.1.mlp.up_proj.weight.{part}"
        safetensors.torch.save_file(
            tensors | {name: tensors[name][:-1]}, base / "model.safetensors"
        )
        error = tiny.train(base, data, tmp_path / "out", status=2).stderr
        assert f"up_proj.weight is in 4 bits, but its {part.split('.')[0]} " in " ".join(
            error.split()
        )
