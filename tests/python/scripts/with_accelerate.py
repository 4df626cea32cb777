"""Accelerate, with a save and a load half way."""

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from common import ACCUMULATE, ADAMW, ROWS, ZERO, args, keep, make_data, make_model

config = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": ACCUMULATE,
    "gradient_clipping": 0.1,
    "zero_optimization": ZERO,
}
plugin = None if args.stage is None else DeepSpeedPlugin(hf_ds_config=config)
accelerator = Accelerator(
    cpu=args.task == "cpu", gradient_accumulation_steps=ACCUMULATE, deepspeed_plugin=plugin
)
model = make_model()
keep(model.state_dict(), "before")
optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
model, optimizer, loader = accelerator.prepare(
    model, optimizer, torch.utils.data.DataLoader(make_data(), ROWS)
)
for number, (x, y) in enumerate(loader, 1):
    with accelerator.accumulate(model):
        accelerator.backward(torch.nn.functional.mse_loss(model(x), y))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    if number == 2 * ACCUMULATE:
        accelerator.save_state(f"{args.out}/state")
        accelerator.load_state(f"{args.out}/state")
keep(accelerator.get_state_dict(model))
