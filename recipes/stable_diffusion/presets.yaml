digits:
  about: A small model learns to draw scikit-learn's handwritten digits, in a few minutes of one core and with no network.
  options:
    model.learning_rate: 2.0e-3
    model.warmup_steps: 50
    model.lr_schedule: linear
    model.num_inference_steps: 20
    model.guidance_scale: 3.0
    data.batch_size: 32
    data.caption_dropout: 0.1
    data.cache_latents: true
    data.cache_text: true
    trainer.max_steps: 1000
    trainer.check_val_every_n_epoch: 5

sd-generation:
  about: >-
    SD on one device. The source gives batch 4 or 8 (A100: 1); batch 4, SD 1.4 at 512 px, 50 DDIM steps and 4 images per
    prompt are our choice.
  source: https://huggingface.co/blog/habana-gaudi-2-benchmark
  published:
    seconds_per_image: {gaudi: 4.34, gaudi2: 1.19, a100: 2.63}
  options:
    model.model_name_or_path: CompVis/stable-diffusion-v1-4
    model.height: 512
    model.width: 512
    model.scheduler: ddim
    model.num_inference_steps: 50
    model.guidance_scale: 7.5
    data.batch_size: 4
    data.images_per_prompt: 4
    trainer.devices: 1
    trainer.precision: bf16-true

sdxl-generation:
  about: SDXL at 1024 px in 30 steps. One device, batch 1, bf16 and the checkpoint's scheduler are our choice.
  source: &stability https://stability.ai/news/putting-the-ai-supercomputer-to-work
  published:
    seconds_per_image: {gaudi2: 3.2, a100: 3.6, a100_tensorrt: 2.7}
  options: &large
    model.model_name_or_path: stabilityai/stable-diffusion-xl-base-1.0
    model.height: 1024
    model.width: 1024
    model.num_inference_steps: 30
    data.batch_size: 1
    trainer.devices: 1
    trainer.precision: bf16-true

sd3-8b-generation:
  about: An SD3 of 8B parameters. The source gives no settings and no time; SD 3.5 Large and all else are our choice.
  source: *stability
  options:
    <<: *large
    model.model_name_or_path: stabilityai/stable-diffusion-3.5-large
    model.num_inference_steps: 28
    model.guidance_scale: 3.5

sd3-2b-training-batch16:
  about: >-
    The 2B MMDiT of depth 24 at batch 16 on 16 devices. The random start, 256 px, the optimizer, the steps and the caches
    are our choice. Give it your images; the digits stand in for timing.
  source: *stability
  published:
    samples_per_second: {gaudi2: 927}
  options: &training
    model.model_name_or_path: stabilityai/stable-diffusion-3-medium-diffusers
    model.from_scratch: true
    model.config: {num_layers: 24}
    model.height: 256
    model.width: 256
    model.learning_rate: 1.0e-4
    model.warmup_steps: 1000
    data.batch_size: 16
    data.caption_dropout: 0.1
    data.cache_latents: true
    data.cache_text: true
    data.num_workers: 4
    trainer.devices: 8
    trainer.num_nodes: 2
    trainer.strategy: fast_ddp
    trainer.precision: bf16-mixed
    trainer.max_steps: 10000
    trainer.check_val_every_n_epoch: null
    trainer.val_check_interval: 1000
    trainer.log_every_n_steps: 100
    save_every_n_steps: 1000

sd3-2b-training-batch32:
  about: The same at batch 32.
  source: *stability
  published:
    samples_per_second: {gaudi2: 1254}
  options:
    <<: *training
    data.batch_size: 32

sd3-2b-training-256-devices:
  about: The same at batch 16 on 32 hosts of 8 devices.
  source: *stability
  published:
    samples_per_second: {gaudi2: 12654, a100: 3992}
  options:
    <<: *training
    trainer.num_nodes: 32
