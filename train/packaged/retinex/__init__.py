"""Low-light weights. Their model card is in docs/low-light.md."""
