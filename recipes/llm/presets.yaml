demo:
  about: SmolLM2-135M learns Python's documentation with LoRA, in some minutes of CPU time.
  options:
    model.lora_rank: 8
    model.learning_rate: 1.0e-3
    model.max_new_tokens: 32
    data.max_length: 128
    data.batch_size: 2
    data.hold_out: 0.005
    trainer.max_steps: 30

bloomz:
  about: The published latency of BLOOMZ 176B on 8 devices. The number of timed runs is our choice.
  source: https://huggingface.co/blog/habana-gaudi-2-bloom
  published:
    latency_seconds: {gaudi2: 3.717, a100: 4.402}
  options: &bloomz
    model.model_name_or_path: bigscience/bloomz
    model.max_new_tokens: 100
    model.ignore_eos: true
    model.tensor_parallel: 8
    model.latency_runs: 5
    data.prompt: DeepSpeed is a machine learning framework
    data.batch_size: 1
    trainer.devices: 8
    trainer.precision: bf16-true

bloomz-7b1:
  about: The same with BLOOMZ 7.1B.
  source: https://huggingface.co/blog/habana-gaudi-2-bloom
  published:
    latency_seconds: {gaudi2: 0.737, a100: 2.417, gaudi: 3.029}
  options:
    <<: *bloomz
    model.model_name_or_path: bigscience/bloomz-7b1

bloomz-7b1-single:
  about: The same with BLOOMZ 7.1B on one device.
  source: https://huggingface.co/blog/habana-gaudi-2-bloom
  published:
    latency_seconds: {gaudi2: 1.066, a100: 2.119, gaudi: 2.865}
  options:
    <<: *bloomz
    model.model_name_or_path: bigscience/bloomz-7b1
    model.tensor_parallel: 1
    trainer.devices: 1

bloomz-dataset:
  about: BLOOMZ 176B adds 50 tokens to the first 16 of each row of a data set of news. The batch size is our choice.
  source: https://huggingface.co/blog/habana-gaudi-2-bloom
  options:
    model.model_name_or_path: bigscience/bloomz
    model.max_new_tokens: 50
    model.tensor_parallel: 8
    data.dataset_name: JulesBelveze/tldr_news:all
    data.prompt_column: content
    data.skip_empty: true
    data.max_input_tokens: 16
    data.batch_size: 32
    trainer.devices: 8
    trainer.precision: bf16-true

llama2-70b-generate:
  about: The published 128 tokens in and 2048 out. Devices, batch size, prompt and bfloat16 are our choice.
  source: https://stability.ai/news/putting-the-ai-supercomputer-to-work
  published:
    tokens_per_second_per_device: {gaudi2: 673, a100_tensorrt_llm: 525}
  options: &llama
    model.model_name_or_path: meta-llama/Llama-2-70b-hf
    model.max_new_tokens: 2048
    model.ignore_eos: true
    model.generation: {do_sample: false}
    model.bucket_size: 128
    model.tensor_parallel: 8
    model.latency_runs: 1
    data.prompt: >-
      A model with seventy billion weights does not fit on one card, so each of its layers is cut into eight parts.
      Every card multiplies the same input by its own part of the weights, and twice in each layer the cards add up
      their results. Writing one token means reading all of the weights once, however many sequences are in the
      batch, so a large batch costs little more than a small one until the keys and values of the earlier tokens
      outweigh the model itself. The engineer who plans such a job therefore starts from the memory of one card,
      takes away its share of the weights, and divides what is left by the size of one sequence. She then asks how
      long the answers will be, how soon the first word must arrive, and what should happen when one of them ends early.
    data.max_input_tokens: 128
    data.batch_size: 512
    trainer.devices: 8
    trainer.precision: bf16-true

llama2-70b-generate-fp8:
  about: The same with the linear weights in FP8. No figure is published for it.
  source: https://stability.ai/news/putting-the-ai-supercomputer-to-work
  options:
    <<: *llama
    model.fp8_weights: true

llama2-70b-fit:
  about: The published fine-tuning on 256 devices, on your data. ZeRO-3, length, rate and checkpointing are our choice.
  source: https://stability.ai/news/putting-the-ai-supercomputer-to-work
  published:
    tokens_per_second: {gaudi2: 116777}
  options:
    model.model_name_or_path: meta-llama/Llama-2-70b-hf
    model.gradient_checkpointing: true
    model.learning_rate: 2.0e-5
    model.lr_schedule: cosine
    model.warmup_steps: 100
    data.max_length: 4096
    data.batch_size: 2
    trainer.accumulate_grad_batches: 2
    trainer.num_nodes: 32
    trainer.devices: 8
    trainer.strategy: deepspeed_stage_3
    trainer.precision: 16-mixed
    trainer.max_epochs: 1
    trainer.num_sanity_val_steps: 0
