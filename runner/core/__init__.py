"""Cases, rows and their statistics. Nothing here imports torch or Hydra."""
