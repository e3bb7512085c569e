# @package model
# NeMo's Stable Diffusion with only its first stage changed, under Thunder.
fastpath:
  backend: thunder
  regions: [first_stage_model.encode]
