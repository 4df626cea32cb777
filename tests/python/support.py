"""Real ranks for a test, small models, and plain PyTorch to compare them with."""

import copy
import functools
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback

import pytest
import torch
import torch._dynamo  # An optimizer imports it, which would take each rank seconds.
import torch.distributed as dist
from torch import nn

import zerod

WIDTH = 8
ROWS = 2  # Of a micro-batch.


def _be_rank(function, rank, size, store, pipe):
    try:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        torch.set_num_threads(1)
        torch.manual_seed(0)
        zerod.init_distributed("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
        result = function()
        dist.barrier()
        pipe.send((None, result))
    except BaseException:
        pipe.send((f"rank {rank}: {traceback.format_exc()}", None))
    sys.stderr.flush()
    os._exit(0)


def run_ranks(size, function):
    """Returns each rank's result."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe(duplex=False) for _ in range(size)]
        ranks = [
            context.Process(
                target=_be_rank, args=(function, i, size, f"{folder}/store", pipes[i][1])
            )
            for i in range(size)
        ]
        for rank, (_, end) in zip(ranks, pipes, strict=True):
            rank.start()
            end.close()
        results = {}
        try:
            while waiting := [pipe for pipe, _ in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, 300)
                assert ready, "the ranks hang"
                failure, results[ready[0]] = ready[0].recv()
                if failure:
                    pytest.fail(failure, pytrace=False)
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        return [results[pipe] for pipe, _ in pipes]


def ranks(size=2):
    """Runs a test's body on each of `size` ranks."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            run_ranks(size, functools.partial(test, **arguments))

        return run

    return decorate


def config(stage, *, accumulate=1, precision="fp32", zero=None, **rest):
    return {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_accumulation_steps": accumulate,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": WIDTH}
        | (zero or {}),
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 8},
    } | rest


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 13), nn.Tanh(), nn.Dropout(dropout), nn.Linear(13, WIDTH)
        )

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Net(nn.Module):
    """Its output layer is tied to its embedding. It returns its loss."""

    def __init__(self, block=Block, call=lambda block, x: block(x)):
        super().__init__()
        self.embed = nn.Embedding(11, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(4))
        self.head = nn.Linear(WIDTH, 11, bias=False)
        self.head.weight = self.embed.weight
        self.call = call

    def forward(self, tokens):
        x = self.embed(tokens[:, :-1])
        for block in self.blocks:
            x = self.call(block, x)
        return nn.functional.cross_entropy(self.head(x).float().mT, tokens[:, 1:])


def batch(step, number):
    return torch.randint(
        11, (ROWS, 6), generator=torch.Generator().manual_seed(step * 100 + number)
    )


def own_batch(step, micro_step=0):
    return batch(step, micro_step * dist.get_world_size() + dist.get_rank())


def adamw(parameters):
    # With a smaller eps, a gradient that is 0 but for rounding would move its weight at random.
    return torch.optim.AdamW(parameters, lr=0.02, eps=1e-3, weight_decay=0.1)


def start(model, stage, optimizer=adamw, units=None, **settings):
    given = optimizer and optimizer(model.parameters())
    return zerod.initialize(
        model=model, optimizer=given, config=config(stage, **settings), units=units
    )[0]


def train(engine, steps=3):
    for step in range(engine.global_steps, engine.global_steps + steps):
        for micro_step in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(own_batch(step, micro_step)))
            engine.step()
    return engine


def trained_plainly(model, micro_batches=2, optimizer=adamw, steps=3, after_backward=None):
    """A copy of `model`, after one process has trained it on all ranks' batches."""
    model = copy.deepcopy(model)
    update = optimizer(model.parameters())
    for step in range(steps):
        update.zero_grad()
        for number in range(micro_batches):
            (model(batch(step, number)) / micro_batches).backward()
        if after_backward:
            after_backward(model, update, step)
        update.step()
    return model


def weights(module):
    full = {name: zerod.utils.safe_get_full_fp32_param(p) for name, p in module.named_parameters()}
    frozen = {name: p for name, p in module.named_parameters() if full[name] is None}
    with zerod.zero.GatheredParameters(frozen.values()):
        return full | {name: p.detach().clone() for name, p in frozen.items()}


def bits(module):
    return b"".join(value.numpy().tobytes() for value in weights(module).values())


def assert_alike(module, reference, tolerance=1e-5):
    torch.testing.assert_close(weights(module), weights(reference), rtol=0, atol=tolerance)
