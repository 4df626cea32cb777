"""Builds a job's model as transformers and PEFT would, and writes its result."""

import dataclasses
import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import accelerate
import huggingface_hub
import safetensors
import torch
import transformers
from torch import nn

from zerod import _C
from zerod.config import DTYPES

_AUTO: Any = transformers.AutoModelForCausalLM
_UNPACKED_FORMATS = ("mxfp4", "fp8")  # Of quantized weights, which transformers can widen.


def explain(error: BaseException) -> str:
    """In one line, for somebody who has a command line and no Python."""
    text = " ".join(str(error).split())
    if "trust_remote_code=True" in text:
        return "it has Python code of its own. To run that, add --trust-remote-code"
    text = text.split(" Model type should be one of")[0].split(" You can update Transformers")[0]
    is_plain = isinstance(error, (ValueError, OSError, _C.UsageError))
    return (text if is_plain else f"{type(error).__name__}: {text}")[:2000]


def fetch(trust: bool, folder: str, name: str) -> None:
    """Adds to a snapshot of the hub what models/hf/hub.cc leaves out."""
    patterns = ["vocab.txt", "tekken.json", "*.model", "*.tiktoken", *(["*.py"] if trust else [])]
    snapshot = Path(folder)
    huggingface_hub.snapshot_download(
        name, revision=snapshot.name, cache_dir=snapshot.parents[2], allow_patterns=patterns
    )


def read_config(trust: bool, folder: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    if quantization := getattr(config, "quantization_config", None):
        if (method := quantization.get("quant_method")) not in _UNPACKED_FORMATS:
            raise _C.UsageError(f"its weights are quantized with {method}. Use the original ones")
        quantization["dequantize"] = True
    return config


def without_weights(trust: bool, config: Any, dtype: torch.dtype) -> Any:
    """Its parameters are on the meta device, and its buffers have their values."""
    vars(config).pop("quantization_config", None)
    with accelerate.init_empty_weights(include_buffers=False):
        model = _AUTO.from_config(config, trust_remote_code=trust, dtype=dtype)
    model.tie_weights()
    return model


def replace_parameters(model: nn.Module, values: dict[nn.Parameter, torch.Tensor]) -> None:
    """Those that are tied stay so."""
    new = {old: nn.Parameter(value, old.requires_grad) for old, value in values.items()}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, new[old])


@dataclasses.dataclass
class Recipe:
    """See RecipeOf() in models/hf/transformers.h."""

    files: str
    weights: str  # A folder. Empty: random ones.
    trust_remote_code: bool
    precision: str
    vocab: int  # 0: the config's.
    peft_config: str
    adapter: str  # A file of weights to start from.

    def build(self, with_values: bool = True) -> Any:
        """Without values, the base's parameters are memory that has never been touched."""
        trust, dtype = self.trust_remote_code, DTYPES[self.precision]
        config = read_config(trust, self.files)
        if not with_values:
            model = without_weights(trust, config, dtype)
            blank = {p: torch.empty_like(p, device="cpu") for p in model.parameters()}
            replace_parameters(model, blank)
        elif self.weights:
            model = self._load(config, dtype)
        else:
            vars(config).pop("quantization_config", None)
            model = _AUTO.from_config(config, trust_remote_code=trust, dtype=dtype)
        if self.vocab:
            self._resize(model)
        return self._adapt(model) if self.peft_config else model

    def _load(self, config: Any, dtype: torch.dtype) -> Any:
        # The job's own small files, and no adapter that may lie beside the weights.
        weights = [*Path(self.weights).glob("*.safetensors*")]
        with tempfile.TemporaryDirectory() as folder:
            for file in *Path(self.files).iterdir(), *weights:
                if not file.name.startswith("adapter"):
                    Path(folder, file.name).symlink_to(file.absolute())
            model, report = _AUTO.from_pretrained(
                folder,
                config=config,
                dtype=dtype,
                trust_remote_code=self.trust_remote_code,
                use_safetensors=True,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            raise _C.UsageError(f"{self.weights} lacks {missing[0]}, which its config calls for")
        return model

    @torch.no_grad()
    def _resize(self, model: Any) -> None:
        """New rows are the mean of the old ones, as in a built-in model."""
        known = len(model.get_input_embeddings().weight)
        model.resize_token_embeddings(self.vocab, mean_resizing=False)
        for table in model.get_input_embeddings(), model.get_output_embeddings():
            for rows in table.parameters(recurse=False):
                rows[known:] = rows[:known].mean(0, dtype=torch.float32)

    def _adapt(self, model: Any) -> Any:
        import peft  # It takes seconds.

        settings = json.loads(self.peft_config) | {"inference_mode": False}
        config = peft.PeftConfig.from_peft_type(**settings)
        if not self.adapter:
            try:
                return peft.get_peft_model(model, config)
            except ValueError as error:
                raise _C.UsageError(f"PEFT cannot adapt the model: {explain(error)}") from error
        folder, is_prompt = str(Path(self.adapter).parent), config.is_prompt_learning
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            try:
                model = peft.PeftModel.from_pretrained(
                    model, folder, config=config, is_trainable=not is_prompt
                )
            except (UserWarning, RuntimeError, ValueError) as error:
                cause = explain(error)[:500]
                raise _C.UsageError(f"the adapter is for another base model: {cause}") from error
        # Of a prompt, PEFT saves only the embeddings, so those are what goes on.
        if is_prompt:
            model.prompt_encoder["default"].embedding.requires_grad_()
        return model


def _save_adapter(model: Any, start: str, folder: str) -> None:
    import peft

    # One that came with a frozen table of its own still needs that.
    has_tables = False
    if start:
        with safetensors.safe_open(start, "pt") as file:
            own = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
            has_tables = len(file.keys()) > len(own)
    model.save_pretrained(folder, save_embedding_layers=has_tables)


@torch.no_grad()
def export(
    _trust: bool,
    recipe: dict[str, Any],
    trained: str,
    precision: str,
    model_out: str,
    adapter_out: str,
) -> None:
    """`trained` is a folder of safetensors, with all that the recipe's weights do not give."""
    made = Recipe(**recipe)
    model = made.build(with_values=bool(made.weights))
    tensors = model.state_dict()
    for path in Path(trained).glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensors[name].copy_(file.get_tensor(name))
    del tensors
    if made.peft_config:
        _save_adapter(model, made.adapter, adapter_out)
    if not model_out:
        return
    merged = model.merge_and_unload() if made.peft_config else model
    # One that the model came with is copied later, unchecked.
    merged.generation_config = transformers.GenerationConfig.from_model_config(merged.config)
    vars(merged.config).pop("quantization_config", None)
    merged.to(DTYPES[precision]).save_pretrained(model_out, max_shard_size="5GB")
