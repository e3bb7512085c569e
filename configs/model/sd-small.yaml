# Stable Diffusion's encoders with a UNet of one level.
extends: sd
model:
  unet:
    block_out_channels: [320]
    down_block_types: [CrossAttnDownBlock2D]
    up_block_types: [CrossAttnUpBlock2D]
data:
  batch_size: 1
