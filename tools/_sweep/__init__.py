"""What tools/sweep.py is made of: planning runs, the manifest, and running jobs here or through Slurm."""
