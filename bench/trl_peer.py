"""One rank of TRL's SFTTrainer on finetune.py's task: trl_peer.py MODEL DATA OUT SETTINGS.

SETTINGS is JSON that adds to its SFTConfig.
"""

import json
import sys
from pathlib import Path

import datasets
import peft
import torch
import trl
from finetune import LEARNING_RATE, LORA_RANK, ROW_TOKENS


def main() -> None:
    model, data, out, settings = sys.argv[1:]
    config = trl.SFTConfig(
        out,
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_length=ROW_TOKENS,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        save_strategy="no",
        report_to="none",
        logging_steps=1,
        model_init_kwargs={"dtype": torch.float32, "attn_implementation": "sdpa"},
        **json.loads(settings),
    )
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    trainer = trl.SFTTrainer(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(
            r=LORA_RANK,
            lora_alpha=2 * LORA_RANK,
            target_modules="all-linear",
            task_type="CAUSAL_LM",
        ),
    )
    result = trainer.train()
    trainer.save_model(f"{out}/adapter")
    if trainer.is_world_process_zero():
        report = {"seconds": result.metrics["train_runtime"], "loss": result.training_loss}
        Path(out, "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
