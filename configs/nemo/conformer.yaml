# A Conformer small enough for a CPU, in the layout that NeMo 3.0 reads.
name: conformer
trainer:
  accelerator: auto
  devices: 1
  max_steps: 16
  log_every_n_steps: 1
  logger: false  # exp_manager adds the logger and the checkpoints
  enable_checkpointing: false
  enable_model_summary: false
exp_manager:
  exp_dir: runs
  name: ${name}
  create_checkpoint_callback: false
model:
  sample_rate: 16000
  labels: [a, b, c, d]
  train_ds:
    manifest_filepath: null  # tones are generated
    sample_rate: ${model.sample_rate}
    labels: ${model.labels}
    batch_size: 4
    shuffle: true
    num_workers: 0
  preprocessor:
    _target_: nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor
    sample_rate: ${model.sample_rate}
    features: 32
  encoder:
    _target_: nemo.collections.asr.modules.ConformerEncoder
    feat_in: ${model.preprocessor.features}
    n_layers: 2
    d_model: 32
    n_heads: 2
    conv_kernel_size: 5
    conv_norm_type: group_norm4
  decoder:
    _target_: nemo.collections.asr.modules.ConvASRDecoder
    feat_in: ${model.encoder.d_model}
    num_classes: 4
    vocabulary: ${model.labels}
  optim:
    name: adamw
    lr: 2.0e-3
