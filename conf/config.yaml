defaults:
  - schema
  - app
  - allocation: uniform
  - size: 128m
  - data: openwebtext
  - reference: gpt2
  - logger: wandb
  - experiment: null
  - _self_
