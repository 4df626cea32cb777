"""A loop of one's own."""

import torch
from common import ACCUMULATE, ADAMW, ROWS, ZERO, args, keep, make_data, make_model

model = make_model()
keep(model.state_dict(), "before")
if args.stage is None:
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    for x, y in torch.utils.data.DataLoader(make_data(), 4 * ROWS):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    keep(model.state_dict())
else:
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_accumulation_steps": ACCUMULATE,
        "gradient_clipping": 0.1,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": ZERO,
    }
    deepspeed.init_distributed()
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    data = make_data()
    sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
    for x, y in torch.utils.data.DataLoader(data, ROWS, sampler=sampler, num_workers=1):
        engine.backward(
            torch.nn.functional.mse_loss(engine(x.to(engine.device)), y.to(engine.device))
        )
        engine.step()
    with deepspeed.zero.GatheredParameters(model.parameters()):
        keep({key: value.cpu() for key, value in model.state_dict().items()})
