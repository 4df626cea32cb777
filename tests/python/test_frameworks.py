"""Scripts that are written for DeepSpeed, under `zerod run`, against one plain process."""

import functools
import sys

import pytest
import torch
from commands import SCRIPTS, ZEROD, call, metrics

TASKS = {
    "loop": "loop.py",
    "accelerate": "with_accelerate.py",
    "cpu": "with_accelerate.py",
    "fabric": "with_lightning.py",
    "lightning": "with_lightning.py",
} | dict.fromkeys(["encoder", "encoder-decoder", "moe", "lora", "sft", "dpo"], "with_trainer.py")
RESUMED = ["encoder", "encoder-decoder", "moe", "lora"]
IN_CI = [("loop", 2), ("loop", 3), ("moe", 3), ("fabric", 3)]


def write_model(task, folder):
    import tokenizers
    import transformers

    sizes = {
        "vocab_size": 32,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "initializer_range": 0.2,
    }
    torch.manual_seed(0)
    if task == "encoder":
        config = transformers.BertConfig(
            **sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
        )
        model = transformers.BertForMaskedLM(config)
    elif task == "encoder-decoder":
        config = transformers.T5Config(
            vocab_size=32,
            d_model=16,
            d_kv=8,
            d_ff=24,
            num_layers=2,
            num_heads=2,
            dropout_rate=0.0,
            decoder_start_token_id=0,
        )
        model = transformers.T5ForConditionalGeneration(config)
    elif task == "moe":
        config = transformers.MixtralConfig(
            **sizes, num_key_value_heads=1, num_local_experts=8, num_experts_per_tok=2
        )
        model = transformers.MixtralForCausalLM(config)
    else:
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
        )
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(32)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w2"
    ).save_pretrained(folder)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    @functools.cache
    def run(task):
        folder = tmp_path_factory.mktemp(task)
        if TASKS[task] == "with_trainer.py":
            write_model(task, folder / "model")
        call(sys.executable, SCRIPTS / TASKS[task], folder / "plain", task)
        return folder / "plain"

    return run


@pytest.mark.parametrize(
    ("task", "stage"),
    [
        pytest.param(task, stage, marks=() if (task, stage) in IN_CI else pytest.mark.slow)
        for task in TASKS
        for stage in (2, 3)
    ],
)
def test_it_trains_as_one_process_does(task, stage, reference):
    plain = reference(task)
    out, job = plain.parent / f"stage{stage}", plain.parent / f"job{stage}"
    command = [
        ZEROD,
        "run",
        "--num_gpus",
        2,
        "--out",
        job,
        SCRIPTS / TASKS[task],
        out,
        task,
        "--stage",
        stage,
    ]
    if task in RESUMED:
        call(*command, "--stop")
        assert len(metrics(job)) == 2
        command.append("--resume")
    assert call(*command).stderr.count("stands in for DeepSpeed") == 1

    steps = [line["step"] for line in metrics(job)]
    assert steps == list(range(1, 7 if TASKS[task] == "with_trainer.py" else 5))
    before, expected = torch.load(plain / "before.pt"), torch.load(plain / "after.pt")
    assert max((before[key] - expected[key]).abs().max() for key in before) > 5e-3
    result = torch.load(out / "after.pt")
    torch.testing.assert_close({key: result[key] for key in expected}, expected, rtol=0, atol=1e-4)
    if (plain / "generated.pt").exists():
        torch.testing.assert_close(
            torch.load(out / "generated.pt"), torch.load(plain / "generated.pt")
        )
