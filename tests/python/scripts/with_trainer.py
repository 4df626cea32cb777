"""Hugging Face's Trainer, and TRL's. The model is in OUT/../model."""

import pathlib

import safetensors.torch
import torch
import transformers
from common import ACCUMULATE, ADAMW, RANK, ROWS, ZERO, args, keep

SOURCE = pathlib.Path(args.out).parent / "model"
AUTO = dict.fromkeys(
    [
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    ],
    "auto",
)
SETTINGS = {
    "output_dir": args.out,
    "deepspeed": None if args.stage is None else AUTO | {"zero_optimization": ZERO},
    "per_device_train_batch_size": ROWS,
    "gradient_accumulation_steps": ACCUMULATE,
    "num_train_epochs": 2,
    "learning_rate": ADAMW["lr"],
    "adam_epsilon": ADAMW["eps"],
    "weight_decay": ADAMW["weight_decay"],
    "max_grad_norm": 0.5,
    "warmup_steps": 1,
    "save_steps": 2,
    "bf16": False,
    "use_cpu": args.task == "encoder",
    "disable_tqdm": True,
    "report_to": [],
}
# An epoch's last step has half the micro-batches.
tokens = torch.randint(
    3, 32, (2 * 4 * ROWS + 2 * ROWS, 8), generator=torch.Generator().manual_seed(1)
)
rows = [{"input_ids": row, "labels": row} for row in tokens]


class Stop(transformers.TrainerCallback):
    def on_save(self, arguments, state, control, **rest):
        control.should_training_stop = args.stop


def words(row):
    return " ".join(f"w{token}" for token in row.tolist())


def with_trl():
    import datasets
    import trl

    if args.task == "sft":
        # Rows differ in length, so the loss is a mean over the tokens of all ranks.
        texts = [{"text": words(row[: 3 + i % 5])} for i, row in enumerate(tokens)]
        return trl.SFTTrainer(
            str(SOURCE), trl.SFTConfig(**SETTINGS), train_dataset=datasets.Dataset.from_list(texts)
        )
    pairs = [
        {"prompt": words(r[:2]), "chosen": " " + words(r[2:5]), "rejected": " " + words(r[5:])}
        for r in tokens
    ]
    return trl.DPOTrainer(
        str(SOURCE), args=trl.DPOConfig(**SETTINGS), train_dataset=datasets.Dataset.from_list(pairs)
    )


def with_transformers():
    reentrant = {"use_reentrant": args.task == "moe"}
    arguments = transformers.TrainingArguments(
        **SETTINGS,
        gradient_checkpointing=args.task != "encoder",
        gradient_checkpointing_kwargs=reentrant,
    )
    if args.task == "encoder-decoder":
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(SOURCE)
    elif args.task == "encoder":
        model = transformers.AutoModelForMaskedLM.from_pretrained(SOURCE)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(SOURCE)
    if args.task == "lora":
        import peft

        torch.manual_seed(0)
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=4, lora_alpha=64, target_modules="all-linear")
        )
    return transformers.Trainer(model, arguments, train_dataset=rows)


trainer = with_trl() if args.task in ("sft", "dpo") else with_transformers()
trainer.add_callback(Stop)
if args.stage is None:
    trainer.save_model(f"{args.out}/before")
trainer.train(resume_from_checkpoint=args.resume)
trainer.save_model(f"{args.out}/after")
for name in ("before", "after") if RANK == 0 else ():
    for file in pathlib.Path(args.out, name).glob("*.safetensors"):
        # At stage 3, transformers gives BERT's norms their old names.
        state = safetensors.torch.load_file(file).items()
        keep({k.replace(".gamma", ".weight").replace(".beta", ".bias"): v for k, v in state}, name)
if args.task in ("encoder-decoder", "lora"):
    text = trainer.model.eval().generate(input_ids=tokens[:1], max_new_tokens=4, do_sample=False)
    keep({"tokens": text}, "generated")
