kind: wandb
