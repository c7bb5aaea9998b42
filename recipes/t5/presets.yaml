demo:
  about: T5-small learns to write the first line of Python's docstrings, in some minutes of CPU time.
  options:
    model.max_new_tokens: 24
    data.max_source_length: 96
    data.max_target_length: 32
    data.hold_out: 0.1
    trainer.max_epochs: 1

t5-3b:
  about: The published fine-tuning at batch 1 on 8 devices. Lengths, rate and epochs are our choice.
  source: https://huggingface.co/blog/habana-gaudi-2-benchmark
  published:
    samples_per_second: {gaudi2: 19.7}
  options: &base
    model.model_name_or_path: google-t5/t5-3b
    model.gradient_checkpointing: true
    model.learning_rate: 5.0e-5
    model.lr_schedule: linear
    model.max_new_tokens: 128
    data.dataset_name: "abisee/cnn_dailymail:3.0.0@96df5e686bee6baa90b8bee7c28b81fa3fa6223d"
    data.text_column: article
    data.summary_column: highlights
    data.max_source_length: 1024
    data.max_target_length: 128
    data.batch_size: 1
    trainer.devices: 8
    trainer.strategy: fast_ddp
    trainer.precision: 32-true
    trainer.max_epochs: 3
    trainer.num_sanity_val_steps: 0
    trainer.log_every_n_steps: 100
    save_every_n_steps: 5000
  switches: &switches
    lazy: {use_fused_adam: true}  # the published run was lazy, with the vendor's AdamW

t5-3b-batch16:
  about: The same at batch 16, as the published GPU baseline ran it.
  source: https://huggingface.co/blog/habana-gaudi-2-benchmark
  published:
    samples_per_second: {a100: 8.07}
  options:
    <<: *base
    data.batch_size: 16
  switches: *switches
