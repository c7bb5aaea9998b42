# One step takes all four answers, so it does not matter how the ranks share them.
data:
  class_path: litgpt.data.JSON
  init_args: {json_path: answers, num_workers: 0}
train: {epochs: 8, global_batch_size: 4, micro_batch_size: 1, lr_warmup_steps: 1}
# With its default of 100 new tokens, litgpt skips the sample text. Under LoRA rank 0 would write it alone, and hang.
eval: {initial_validation: true}
optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.01}}
precision: 32-true
logger_name: csv
