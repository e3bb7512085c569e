# Settings of examples/stable_diffusion.py. Override any of them as key=value, such as trainer.max_steps=500.
seed: 0
log_dir: runs
baseline_steps: 20  # eager steps from the same seed, to compare time and loss; 0 skips them

model:
  name: auto  # a file in configs/model; auto is sd on a GPU and tiny on a CPU
  pretrained: null  # a hub name or folder in diffusers' layout; it replaces the architecture in that file
  learning_rate: 1.0e-4
  fastpath:  # any FastPath option, or false
    wait_for_compiler: true  # so that a short run shows the final speed

data:
  folder: null  # images with captions; null uses the photographs that scikit-image ships
  workers: 4

trainer:  # any Trainer argument
  accelerator: auto
  devices: 1
  precision: bf16-mixed
  max_steps: 200
  gradient_clip_val: 1.0
  enable_checkpointing: false
