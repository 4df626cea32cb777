"""What transformers saves, zerod reads; and what zerod exports, transformers loads."""

import pytest
import torch
import transformers
from driver import run_driver
from transformers import AutoModelForCausalLM, AutoTokenizer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SHAPE = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
CONFIGS = {
    "gpt2": transformers.GPT2Config(**SHAPE, bos_token_id=0, eos_token_id=0),
    "llama": transformers.LlamaConfig(**SHAPE, intermediate_size=48, num_key_value_heads=2),
    "tied_llama": transformers.LlamaConfig(**SHAPE, intermediate_size=48, tie_word_embeddings=True),
}


def assert_exports(model, source, dtype, out, *max_file_bytes):
    run_driver("export", source, dtype, out, *max_file_bytes)
    loaded, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    assert loaded.dtype == DTYPES[dtype]
    expected = {name: value.to(DTYPES[dtype]) for name, value in model.state_dict().items()}
    torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("exported", DTYPES)
@pytest.mark.parametrize("stored", DTYPES)
@pytest.mark.parametrize("family", CONFIGS)
def test_sharded_weights_convert_as_in_pytorch(family, stored, exported, tmp_path):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIGS[family], dtype=torch.float32)
    for parameter in model.parameters():  # From below fp16's subnormals to near its largest.
        parameter.data = parameter.data.normal_() * 2.0 ** torch.randint(-30, 13, parameter.shape)
    model.to(DTYPES[stored]).save_pretrained(tmp_path / "source", max_shard_size="30KB")
    assert (tmp_path / "source/model.safetensors.index.json").exists()
    assert_exports(model, tmp_path / "source", exported, tmp_path / "out")


@pytest.mark.parametrize("family", CONFIGS)
def test_an_export_in_several_files_loads(family, tmp_path):
    model = AutoModelForCausalLM.from_config(CONFIGS[family], dtype=torch.float32)
    model.save_pretrained(tmp_path / "source")
    assert_exports(model, tmp_path / "source", "bf16", tmp_path / "out", "10000")
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 3


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_hub_model_keeps_its_weights_and_tokenizer(name, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    run_driver("export", name, "fp32", tmp_path / "out")
    from_zerods_download = {"cache_dir": cache, "local_files_only": True}
    model = AutoModelForCausalLM.from_pretrained(name, **from_zerods_download)
    assert_exports(model, name, "bf16", tmp_path / "out")

    original = AutoTokenizer.from_pretrained(name)
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.encode("Héllo, 123") == original.encode("Héllo, 123")
    assert exported.chat_template == original.chat_template
    assert exported.special_tokens_map == original.special_tokens_map
