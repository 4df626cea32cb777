"""Tiny Hugging Face models, data for them, and their training by plain PyTorch."""

import json

import tokenizers
import torch
import transformers
from commands import ZEROD, call

SPECIAL = ["<pad>", "<eos>", "<user>", "<bot>"]
VOCABULARY = 256 + len(SPECIAL)
TEMPLATE = (
    "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<bot>' }}{{ m.content }}<eos>"
    "{% endfor %}{{ '<bot>' if add_generation_prompt else '' }}"
)
COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
DENSE = COMMON | {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
DENSE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
CONFIGS = {
    "llama": DENSE,
    "gemma3_text": DENSE
    | {"head_dim": 8, "sliding_window": 5, "query_pre_attn_scalar": 12}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "phi3": DENSE,
    "olmo2": DENSE,
    "qwen3_moe": DENSE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3_5_text": DENSE
    | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "gpt_oss": DENSE
    | {"head_dim": 8, "sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2},
    "mamba": COMMON | {"hidden_size": 32, "state_size": 4, "num_hidden_layers": 2},
}
BATCH, LR = 4, 0.1
# Unlike Adam, it does not magnify rounding.
SGD = {"optimizer": {"type": "SGD", "params": {"lr": LR}}, "gradient_clipping": 0}
SGD["zero_optimization"] = {"stage3_param_persistence_threshold": 0}


def save_tokenizer(folder, unigram=False):
    """Its tokens are bytes. zerod itself cannot read one that is a `unigram` model."""
    tokens = SPECIAL + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(
        tokenizers.models.Unigram([(token, -1.0) for token in tokens], 0, False)
        if unigram
        else tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, [])
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<eos>", pad_token="<pad>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def save_model(kind, folder, seed=0, **changes):
    """Returns it. No parameter is constant."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return load(folder)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def ragged_rows(count=3 * BATCH):
    """Of unequal lengths. The start of each has no targets."""
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(5, 30, (count,), generator=generator)
    rows = [torch.randint(4, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]
    return [{"input_ids": ids, "labels": [-100] * 3 + ids[3:]} for ids in rows]


def chat(question, answer):
    turns = {"user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def chat_row(tokenizer, question, answer):
    """What TEMPLATE makes of that chat."""
    prompt, rest = tokenizer([f"<user>{question}<eos><bot>", f"{answer}<eos>"]).input_ids
    return {"input_ids": prompt + rest, "labels": [-100] * len(prompt) + rest}


def mean_loss(model, rows):
    """By the model's own loss, of one row at a time."""
    counts = [sum(label != -100 for label in row["labels"][1:]) for row in rows]
    losses = [model(**{key: torch.tensor([row[key]]) for key in row}).loss for row in rows]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def reference_losses(model, rows):
    """Trains `model` as train() does."""
    optimizer = torch.optim.SGD([p for p in model.train().parameters() if p.requires_grad], LR)
    losses = []
    for start in range(0, len(rows), BATCH):
        optimizer.zero_grad()
        loss = mean_loss(model, rows[start : start + BATCH])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train_command(model, data, out, *flags):
    return [
        ZEROD,
        "train",
        "--model",
        model,
        "--data",
        data,
        "--out",
        out,
        "--precision=fp32",
        *flags,
    ]


def train(model, data, out, *flags, **options):
    steps = "--config", json.dumps(SGD), "--batch-size", BATCH, "--micro-batch-size=2"
    return call(*train_command(model, data, out, *steps, "--no-shuffle", *flags), **options)


def evaluate(model, data, *flags):
    words = "eval", "--model", model, "--data", data, "--precision=fp32", "--json", *flags
    return json.loads(call(ZEROD, *words).stdout)["eval_loss"]


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)
