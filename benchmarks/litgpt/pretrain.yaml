# One step takes all four blocks of the text, so it does not matter how the ranks share them.
# The validation text repeats itself, since litgpt reports only the loss of rank 0.
model_config: {name: tiny, n_layer: 2, n_head: 4, n_embd: 32, block_size: 64, vocab_size: 49152}
tokenizer_dir: tokenizer
data:
  class_path: litgpt.data.TextFiles
  init_args: {train_data_path: text/learn, val_data_path: text/judge, num_workers: 0}
train: {max_tokens: 2048, global_batch_size: 4, micro_batch_size: 1, lr_warmup_steps: 1}
eval: {max_iters: 1, initial_validation: true}
optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.01}}
precision: 32-true
logger_name: csv
