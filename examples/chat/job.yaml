# zerod train --job examples/chat/job.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/chat/train.jsonl
out: runs/job
seq_len: 192
batch_size: 2
epochs: 0.25
lr: 2e-3
schedule: cosine
warmup_ratio: 0.1
lora_rank: 8
lora_targets: [q_proj, v_proj]
no_merge: true
config:  # A DeepSpeed config, or the name of its file.
  gradient_clipping: 0.5
  zero_optimization: {stage: 2}
