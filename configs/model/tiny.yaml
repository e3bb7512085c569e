# The same kinds of block, small enough for a CPU.
model:
  learning_rate: 1.0e-3
  vae:
    block_out_channels: [32, 32]
    down_block_types: [DownEncoderBlock2D, DownEncoderBlock2D]
    up_block_types: [UpDecoderBlock2D, UpDecoderBlock2D]
    layers_per_block: 1
    norm_num_groups: 8
  text_encoder:
    vocab_size: 258
    bos_token_id: 256
    eos_token_id: 257
    hidden_size: 32
    intermediate_size: 64
    num_hidden_layers: 2
    num_attention_heads: 2
  unet:
    block_out_channels: [32]
    down_block_types: [CrossAttnDownBlock2D]
    up_block_types: [CrossAttnUpBlock2D]
    cross_attention_dim: 32
    attention_head_dim: 2
    norm_num_groups: 8
data:
  image_size: 32
  batch_size: 4
  workers: 0
trainer:
  precision: 32-true  # most CPUs are slow in bf16
  max_steps: 100
