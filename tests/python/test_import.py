"""DeepSpeed's checkpoints. tests/fixtures/deepspeed/make had the real one write them."""

import json
import os
import pathlib
import runpy
import shutil
import sys

import pytest
import tiny_models as tiny
import torch
from commands import SCRIPTS, ZEROD, call, metrics
from support import run_ranks

import zerod
from zerod import deepspeed_checkpoint

SAVED = pathlib.Path(__file__).parents[1] / "fixtures" / "deepspeed"
TAG = "global_step8"


def assert_goes_on(case, folder, tmp_path):
    """On three ranks, where two saved it."""

    def resume():
        sys.modules["deepspeed"] = zerod
        sys.argv = ["", "resume", case, str(folder), str(tmp_path / "losses.json")]
        runpy.run_path(str(SCRIPTS / "moving.py"))

    run_ranks(3, resume)
    actual, expected = (
        torch.tensor(json.loads(path.read_text()), dtype=torch.float64)
        for path in (tmp_path / "losses.json", SAVED / f"{case}.json")
    )
    # The loss, whose error in 16 bits is their rounding; then the rate, scale and skipped steps.
    tolerance = {"stage-1": 1e-2, "fp16": 2e-3}.get(case, 1e-5)
    torch.testing.assert_close(actual[:, 0], expected[:, 0], atol=tolerance, rtol=0)
    torch.testing.assert_close(actual[:, 1:], expected[:, 1:], atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    "saved", ["stage-1", "stage-2", "stage-3", "fp16", "universal-stage-2", "universal-stage-3"]
)
def test_load_checkpoint_goes_on_as_deepspeed_did(saved, tmp_path):
    assert_goes_on(saved.removeprefix("universal-"), SAVED / saved, tmp_path)


@pytest.mark.parametrize(("case", "below"), [("stage-2", ""), ("stage-3", TAG), ("fp16", "")])
def test_so_does_an_imported_one(case, below, tmp_path):
    done = call(ZEROD, "import", SAVED / case / below, "--out", tmp_path / "ours")
    assert "(step 8)" in done.stdout and "'args'" in done.stderr
    assert_goes_on(case, tmp_path / "ours", tmp_path)


def change(path, edit):
    unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(zerod.foreign_files.Inert, name) for name in unsafe]):
        content = torch.load(path)
    edit(content)
    torch.save(content, path)


def cut_moment(content):
    state = content["optimizer_state_dict"]["base_optimizer_state"]["state"][0]
    state["exp_avg"] = state["exp_avg"][:-1]


MODEL, RANK_1 = "mp_rank_00_model_states.pt", "zero_pp_rank_1_mp_rank_00_optim_states.pt"
FAULTS = {
    f"{RANK_1} is missing": lambda folder: (folder / RANK_1).unlink(),
    f"{RANK_1} cannot be read": lambda folder: os.truncate(folder / RANK_1, 3000),
    "lacks a part of mix.weight": lambda folder: change(folder / RANK_1, cut_moment),
    "tensor parallelism, over 2": lambda folder: change(
        folder / MODEL, lambda c: c.update(mp_world_size=2)
    ),
    "tensor parallelism .mp_rank_01": lambda folder: (
        folder / "mp_rank_01_model_states.pt"
    ).touch(),
    "pipeline": lambda folder: (folder / "layer_01-model_00-model_states.pt").touch(),
    "stage 0": lambda folder: [path.unlink() for path in folder.glob("zero_*")],
    "not as DeepSpeed writes it": lambda folder: torch.save([1], folder / MODEL),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_is_incomplete_or_of_another_kind_is_refused_by_name(fault, tmp_path):
    folder = shutil.copytree(SAVED / "stage-2" / TAG, tmp_path / TAG)
    FAULTS[fault](folder)
    with pytest.raises(zerod.Error, match=fault):
        deepspeed_checkpoint.open_state(folder)


def test_no_code_in_a_file_is_run_and_the_command_leaves_the_original_alone(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    root = shutil.copytree(SAVED / "stage-2", tmp_path / "saved")
    change(root / TAG / MODEL, lambda content: content.update(extra=[Touch()]))
    assert "'extra'" in call(ZEROD, "import", root, "--out", tmp_path / "ours").stderr
    assert not (tmp_path / "touched").exists()
    assert "holds the checkpoint" in call(ZEROD, "import", root, "--out", root, status=2).stderr
    assert "no checkpoint of" in call(ZEROD, "import", tmp_path, "--out", root, status=2).stderr


def test_zerod_train_goes_on_from_an_import(tmp_path):
    """The files are those of one rank at stage 2, after the first step of plain SGD."""
    rows, folder = tiny.ragged_rows(), tmp_path / "global_step1"
    model = tiny.save_model("llama", tmp_path / "base")
    tiny.reference_losses(model, rows[: tiny.BATCH])
    folder.mkdir()
    shapes = {name: p.shape for name, p in model.named_parameters()}
    described = {"module": model.state_dict(), "buffer_names": [], "param_shapes": [shapes]}
    torch.save(described | {"global_steps": 1}, folder / MODEL)
    state = {
        "partition_count": [1],
        "single_partition_of_fp32_groups": [
            torch.cat([p.data.view(-1) for p in model.parameters()])
        ],
        "base_optimizer_state": {"state": {}, "param_groups": []},
    }
    torch.save({"optimizer_state_dict": state}, folder / RANK_1.replace("rank_1", "rank_0"))
    call(ZEROD, "import", folder, "--out", tmp_path / "out" / "checkpoints")
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    assert "Resuming after step 1" in tiny.train(tmp_path / "base", data, tmp_path / "out").stdout
    losses = [line["loss"] for line in metrics(tmp_path / "out")]
    assert losses == pytest.approx(tiny.reference_losses(model, rows[tiny.BATCH :]), abs=1e-5)
    tiny.train(tmp_path / "base", data, tmp_path / "out", "--epochs=2")
