# Stable Diffusion 1.5.
model:
  vae:
    block_out_channels: [128, 256, 512, 512]
    down_block_types: [DownEncoderBlock2D, DownEncoderBlock2D, DownEncoderBlock2D, DownEncoderBlock2D]
    up_block_types: [UpDecoderBlock2D, UpDecoderBlock2D, UpDecoderBlock2D, UpDecoderBlock2D]
    layers_per_block: 2
  text_encoder:
    hidden_size: 768
    intermediate_size: 3072
    num_hidden_layers: 12
    num_attention_heads: 12
  unet:
    block_out_channels: [320, 640, 1280, 1280]
    down_block_types: [CrossAttnDownBlock2D, CrossAttnDownBlock2D, CrossAttnDownBlock2D, DownBlock2D]
    up_block_types: [UpBlock2D, CrossAttnUpBlock2D, CrossAttnUpBlock2D, CrossAttnUpBlock2D]
    cross_attention_dim: 768
    attention_head_dim: 8
data:
  image_size: 512
  batch_size: 8
