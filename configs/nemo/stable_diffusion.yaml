# A Stable Diffusion small enough for a CPU, in the layout that NeMo 2.4 reads.
name: stable_diffusion
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: 32
  max_steps: 12
  max_epochs: -1
  accumulate_grad_batches: 1
  gradient_clip_val: 0
  log_every_n_steps: 1
  limit_val_batches: 0
  use_distributed_sampler: false
  logger: false  # exp_manager adds the logger and the checkpoints
  enable_checkpointing: false
  enable_model_summary: false
exp_manager:
  exp_dir: runs
  name: ${name}
  create_checkpoint_callback: false
model:
  seed: 1
  precision: ${trainer.precision}
  micro_batch_size: 1
  global_batch_size: 1
  first_stage_key: images
  cond_stage_key: captions
  conditioning_key: crossattn
  cond_stage_trainable: false
  cond_stage_forward: null
  concat_mode: true
  text_embedding_dropout_rate: 0.1
  image_size: 16
  channels: 4
  scale_factor: 0.18215
  scale_by_std: false
  timesteps: 1000
  num_timesteps_cond: 1
  beta_schedule: linear
  linear_start: 0.00085
  linear_end: 0.012
  cosine_s: 8.0e-3
  given_betas: null
  parameterization: eps
  loss_type: l2
  l_simple_weight: 1
  original_elbo_weight: 0
  v_posterior: 0
  learn_logvar: false
  logvar_init: 0
  clip_denoised: true
  use_positional_encodings: false
  log_every_t: 200
  monitor: null
  ckpt_path: null
  ignore_keys: []
  load_only_unet: false
  fused_opt: true
  channels_last: true
  inductor: false
  inductor_cudagraphs: false
  capture_cudagraph_iters: -1
  ddp_overlap: false
  gradient_as_bucket_view: true
  unet_config:
    _target_: nemo.collections.multimodal.modules.stable_diffusion.diffusionmodules.openaimodel.UNetModel
    image_size: 16
    in_channels: 4
    out_channels: 4
    model_channels: 64
    channel_mult: [1]
    attention_resolutions: [1]
    num_res_blocks: 1
    num_heads: 2
    use_spatial_transformer: true
    context_dim: 64
    legacy: false
    use_flash_attention: false
  first_stage_config:
    _target_: nemo.collections.multimodal.models.text_to_image.stable_diffusion.ldm.autoencoder.AutoencoderKL
    embed_dim: 4
    lossconfig: {target: torch.nn.Identity}
    ddconfig:
      double_z: true
      z_channels: 4
      resolution: 32
      in_channels: 3
      out_ch: 3
      ch: 64
      ch_mult: [1, 1]
      num_res_blocks: 1
      attn_resolutions: []
  cond_stage_config:
    _target_: nemo.collections.multimodal.modules.stable_diffusion.encoders.modules.FrozenCLIPEmbedder
    width: 64
    layers: 2
  optim:
    name: adamw
    lr: 1.0e-3
    weight_decay: 0.0
    sched: {name: WarmupHoldPolicy, warmup_steps: 2, hold_steps: 100000}
  data:
    num_workers: 1
    synthetic_data: true
    synthetic_data_length: 1000
    train:
      augmentations: {center_crop_h_w: "32, 32"}
