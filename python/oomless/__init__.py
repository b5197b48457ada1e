"""Makes a PyTorch run fit its GPU. Importing this imports nothing else."""
