"""Lightning's Fabric or its Trainer."""

import lightning
import torch
from common import ADAMW, RANK, RANKS, ROWS, ZERO, args, keep, make_data, make_model
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

data = torch.utils.data.DataLoader(make_data(), 4 * ROWS // RANKS)
keep(make_model().state_dict(), "before")
checkpoint = f"{args.out}/checkpoint"


def strategy(package):
    if args.stage is None:
        return "auto"
    return package.strategies.DeepSpeedStrategy(
        config={
            "zero_optimization": ZERO,
            "gradient_clipping": 0,
            "zero_allow_untested_optimizer": True,
        }
    )


def with_fabric():
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy(lightning.fabric), devices=RANKS)
    fabric.launch()
    with fabric.init_module():
        model = make_model()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), **ADAMW))
    for x, y in fabric.setup_dataloaders(data):
        optimizer.zero_grad()
        fabric.backward(torch.nn.functional.mse_loss(model(x), y))
        optimizer.step()
    fabric.save(checkpoint, {"model": model, "optimizer": optimizer})
    return model


class Module(lightning.LightningModule):
    def configure_model(self):
        if not hasattr(self, "net"):
            self.net = make_model()

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        # Lightning divides by the accumulation steps, and then so does a DeepSpeed engine.
        return loss / 2 if args.stage is None else loss

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), **ADAMW)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def with_trainer():
    def trainer(epochs):
        return lightning.Trainer(
            accelerator="cpu",
            devices=RANKS,
            strategy=strategy(lightning.pytorch),
            max_epochs=epochs,
            accumulate_grad_batches=2,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )

    # It would shuffle the data of several ranks.
    sampler = torch.utils.data.DistributedSampler(data.dataset, RANKS, RANK, shuffle=False)
    ordered = torch.utils.data.DataLoader(data.dataset, data.batch_size, sampler=sampler)
    first, second, module = trainer(1), trainer(2), Module()
    first.fit(Module(), ordered)
    first.save_checkpoint(checkpoint)
    second.fit(module, ordered, ckpt_path=checkpoint)
    second.save_checkpoint(checkpoint)
    second.validate(module, ordered)
    return module.net


model = with_fabric() if args.task == "fabric" else with_trainer()
if args.stage is None:
    keep(model.state_dict())
elif RANK == 0:
    state = convert_zero_checkpoint_to_fp32_state_dict(checkpoint, f"{args.out}/whole.pt")[
        "state_dict"
    ]
    keep({key.removeprefix("net."): value for key, value in state.items()})
