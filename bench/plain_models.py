"""GPT-2 and Llama in PyTorch alone, with transformers' names and shapes for their parameters."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

# A model's config.json.
Config = dict[str, Any]


class Examples:
    """Each row is packed with examples of these lengths, which attend only to themselves."""

    def __init__(self, lengths: list[int], rows: int, device: Any) -> None:
        self.lengths = lengths
        self.positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
        self.starts = torch.tensor([0, *lengths * rows]).cumsum(0).to(device, torch.int32)

    def attend(self, *qkv: Any) -> Any:
        """Takes [rows, tokens, heads, width], and returns the heads joined."""
        if len(self.lengths) == 1:
            return causal_attention(*qkv)
        if qkv[0].is_cpu:
            examples = zip(*(x.split(self.lengths, 1) for x in qkv), strict=True)
            return torch.cat([causal_attention(*example) for example in examples], 1)
        q, k, v = (x.flatten(0, 1) for x in qkv)
        starts, longest = self.starts, max(self.lengths)
        out = varlen_attn(q, k, v, starts, starts, longest, longest, window_size=(-1, 0))
        return out.reshape(*qkv[0].shape[:2], -1)


def causal_attention(*qkv: Any) -> Any:
    q, k, v = (x.transpose(1, 2) for x in qkv)
    grouped = k.size(1) != q.size(1)
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
    return out.transpose(1, 2).flatten(2)


def next_token_loss(hidden: Any, table: Any, ids: Any) -> Any:
    targets = functional.pad(ids[:, 1:], (0, 1), value=-100)
    logits = functional.linear(hidden.flatten(0, 1), table)
    return functional.cross_entropy(logits.float(), targets.flatten())


def scope(**children: Any) -> Any:
    return nn.ModuleDict(children)


class InOutLinear(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x: Any) -> Any:
        return functional.linear(x, self.weight.t(), self.bias)


class Gpt2Block(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.heads = config["n_embd"], config["n_head"]
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = scope(c_attn=InOutLinear(width, 3 * width), c_proj=InOutLinear(width, width))
        self.mlp = scope(c_fc=InOutLinear(width, 4 * width), c_proj=InOutLinear(4 * width, width))

    def forward(self, x: Any, examples: Examples) -> Any:
        qkv = self.attn.c_attn(self.ln_1(x)).unflatten(2, (3, self.heads, -1))
        x = x + self.attn.c_proj(examples.attend(*qkv.unbind(2)))
        return x + self.mlp.c_proj(functional.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh"))


class Gpt2(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_width = width = config["n_embd"]
        self.blocks = [Gpt2Block(config) for _ in range(config["n_layer"])]
        self.transformer = scope(
            wte=nn.Embedding(config["vocab_size"], width),
            wpe=nn.Embedding(config["n_positions"], width),
            h=nn.ModuleList(self.blocks),
            ln_f=nn.LayerNorm(width),
        )

    def forward(self, ids: Any, examples: Examples) -> Any:
        x = self.transformer.wte(ids) + self.transformer.wpe(examples.positions)
        for block in self.blocks:
            x = block(x, examples)
        return self.loss(x, ids)

    def loss(self, x: Any, ids: Any) -> Any:
        return next_token_loss(self.transformer.ln_f(x), self.transformer.wte.weight, ids)


def rotate(heads: Any, cos: Any, sin: Any) -> Any:
    first, second = heads.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)


class LlamaBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.head_width = width // config["num_attention_heads"]
        key_width = config["num_key_value_heads"] * self.head_width
        self.input_layernorm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.post_attention_layernorm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.self_attn = scope(
            q_proj=nn.Linear(width, width, bias=False),
            k_proj=nn.Linear(width, key_width, bias=False),
            v_proj=nn.Linear(width, key_width, bias=False),
            o_proj=nn.Linear(width, width, bias=False),
        )
        self.mlp = scope(
            gate_proj=nn.Linear(width, inner, bias=False),
            up_proj=nn.Linear(width, inner, bias=False),
            down_proj=nn.Linear(inner, width, bias=False),
        )

    def forward(self, x: Any, examples: Examples, cos: Any, sin: Any) -> Any:
        attention, mlp, normed = self.self_attn, self.mlp, self.input_layernorm(x)
        q, k, v = (
            project(normed).unflatten(2, (-1, self.head_width))
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        x = x + attention.o_proj(examples.attend(rotate(q, cos, sin), rotate(k, cos, sin), v))
        normed = self.post_attention_layernorm(x)
        return x + mlp.down_proj(functional.silu(mlp.gate_proj(normed)) * mlp.up_proj(normed))


class Llama(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_width = width = config["hidden_size"]
        self.theta = config["rope_theta"]
        self.blocks = [LlamaBlock(config) for _ in range(config["num_hidden_layers"])]
        self.model = scope(
            embed_tokens=nn.Embedding(config["vocab_size"], width),
            layers=nn.ModuleList(self.blocks),
            norm=nn.RMSNorm(width, config["rms_norm_eps"]),
        )

    def forward(self, ids: Any, examples: Examples) -> Any:
        width = self.blocks[0].head_width
        frequencies = self.theta ** (-torch.arange(0, width, 2, device=ids.device) / width)
        angles = examples.positions[:, None, None] * frequencies
        x, cos, sin = self.model.embed_tokens(ids), angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, examples, cos, sin)
        return self.loss(x, ids)

    def loss(self, x: Any, ids: Any) -> Any:
        return next_token_loss(self.model.norm(x), self.model.embed_tokens.weight, ids)


def make_model(config: Config) -> Any:
    """With no memory for its parameters. Its output layer is tied, and it returns the mean loss."""
    with torch.device("meta"):
        return {"gpt2": Gpt2, "llama": Llama}[config["model_type"]](config)


def flops_per_token(model: Any, lengths: list[int]) -> int:
    """Of forward and backward: the matrix products, and the causal half of attention."""
    weights = sum(p.numel() for n, p in model.named_parameters() if p.dim() == 2 and "wpe" not in n)
    context = sum(length**2 for length in lengths) / sum(lengths)
    return int(6 * (weights + len(model.blocks) * model.attention_width * context))
