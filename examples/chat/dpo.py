"""Teaches a model with TRL's DPO to prefer a command to an evasion. It is a plain TRL script."""

import datasets
import peft
import trl

EVASION = [{"role": "assistant", "content": "Please read the manual."}]

chats = datasets.load_dataset("json", data_files="examples/chat/train.jsonl", split="train")
pairs = chats.map(
    lambda row: {"prompt": row["messages"][:1], "chosen": row["messages"][1:], "rejected": EVASION},
    remove_columns="messages",
)
settings = trl.DPOConfig(
    "runs/dpo/model",
    deepspeed={"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 2}},
    per_device_train_batch_size=1,
    learning_rate=1e-4,
    max_steps=4,
    logging_steps=1,
    bf16=False,
)
trainer = trl.DPOTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    args=settings,
    train_dataset=pairs,
    peft_config=peft.LoraConfig(r=8),
)
trainer.train()
trainer.save_model()
