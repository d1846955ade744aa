"""The outside world: files, locks, the hub, W&B, this machine, logs and errors."""
