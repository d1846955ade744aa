"""The Hydra glue under every verb."""
