"""deepspeed.utils.zero_to_fp32: a checkpoint's weights, in one process and with no engine."""

import copy
import io
from pathlib import Path

import torch
from torch import Tensor, nn

from zerod import _C, checkpoints, deepspeed_checkpoint, process
from zerod.checkpoints import Folder
from zerod.parameters import owner_of


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Folder,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Tensor]:
    folder = checkpoints.find(checkpoint_dir, tag)
    if folder is None:
        raise _C.NoCheckpointError(f"there is no {Path(checkpoint_dir) / 'latest'}: give a tag")
    if deepspeed_checkpoint.is_one(folder):
        raise _C.UsageError(f"{folder} is a checkpoint of DeepSpeed's: use `zerod import` first")
    checkpoint = _C.Checkpoint(folder)
    state: dict[str, Tensor] = {}
    for names in checkpoint.names(not exclude_frozen_parameters):
        value = checkpoint.read(names[0])
        state |= dict.fromkeys(names, value.float() if value.is_floating_point() else value)
    return state


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: Folder,
    output_dir: Folder,
    max_shard_size: object = None,
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes one file: pytorch_model.bin, or model.safetensors."""
    if max_shard_size is not None:
        process.say("max_shard_size has no effect: the weights go into one file")
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters)
    name = "model.safetensors" if safe_serialization else "pytorch_model.bin"
    with checkpoints.replacing(Path(output_dir) / name) as path:
        if safe_serialization:
            from safetensors.torch import save_file

            save_file({key: value.clone() for key, value in state.items()}, path, {"format": "pt"})
        else:
            torch.save(state, path)


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: Folder, tag: str | None = None
) -> nn.Module:
    """Returns the model on the CPU or, if an engine has it, a copy."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    if not any(map(owner_of, model.parameters())):
        model.cpu().load_state_dict(state, strict=False)
        return model
    plain = copy.deepcopy(model).cpu()
    for name, parameter in plain.named_parameters():
        parameter.data = state.get(name, parameter.data).to(parameter.dtype)
    plain.load_state_dict(state, strict=False)
    return plain


def _as_file(value: object) -> io.BytesIO:
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


# Lightning's converter gives the results of these two to torch.load, to learn the client state.


def get_optim_files(checkpoint_dir: Folder) -> list[io.BytesIO]:
    return [_as_file({"optimizer_state_dict": {"zero_stage": None}})]


def get_model_state_file(checkpoint_dir: Folder, zero_stage: object) -> io.BytesIO:
    state = checkpoints.unpack(_C.Checkpoint(checkpoint_dir).user_state)
    return _as_file(checkpoints.client_state_of(state))
