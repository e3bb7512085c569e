# @package model
# The three regions of NeMo's Stable Diffusion. Named, they need no search, and anything that falls back is an error.
fastpath:
  regions: [first_stage_model.encode, cond_stage_model.transformer, apply_model]
  strict: true
