demo:
  about: A small BERT learns Python's documentation on two cards, in a few minutes and with no network.
  options:
    model.config: {num_hidden_layers: 2, hidden_size: 128, num_attention_heads: 2, intermediate_size: 512}
    model.learning_rate: 2.0e-3
    model.warmup_steps: 30
    model.lr_schedule: linear
    data.vocab_size: 4000
    data.max_length: 32
    data.batch_size: 32
    trainer.accelerator: hpu
    trainer.devices: 2
    trainer.strategy: hpu_fast_ddp
    trainer.precision: bf16-mixed
    trainer.max_steps: 700

bert-base-batch32:
  about: The published pre-training at batch 32 on 8 devices. The linear schedule and the Wikipedia dump are our choice.
  source: https://huggingface.co/blog/habana-gaudi-2-benchmark
  published:
    samples_per_second: {gaudi: 520.2, gaudi2: 1580.2, a100: 981.6}
  options: &base
    model.config: {num_hidden_layers: 12, hidden_size: 768, num_attention_heads: 12, intermediate_size: 3072}
    model.learning_rate: 5.0e-5
    model.lr_schedule: linear
    data.dataset_name: ["rojagtap/bookcorpus", "wikimedia/wikipedia:20231101.en@b04c8d1ceb2f5cd4588862100d08de323dccfbaa"]
    data.vocab_size: 32000
    data.max_length: 512
    data.batch_size: 32
    data.num_workers: 2
    data.skip_empty: true
    trainer.devices: 8
    trainer.strategy: fast_ddp
    trainer.precision: bf16-mixed
    trainer.max_steps: 65000
    trainer.log_every_n_steps: 100
    save_every_n_steps: 5000
  switches: &switches
    lazy: {use_fused_adam: true}  # the published run was lazy, with the vendor's AdamW

bert-base-batch64:
  about: The same at batch 64.
  source: https://huggingface.co/blog/habana-gaudi-2-benchmark
  published:
    samples_per_second: {gaudi2: 1835.8, a100: 1082.6}
  options:
    <<: *base
    data.batch_size: 64
    trainer.max_steps: 20000
  switches: *switches
