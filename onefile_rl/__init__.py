"""What the scripts share, because no researcher would vary it. docs/api.md has its names.

data     a task's dataset, checked against the task
tasks    environments and their scores, the record of a task, the collector and the policy
readers  from downloads and files to arrays and transitions
runs     flags and presets, the run folder, checkpoints, logs and evaluation workers
speed    the optimiser's step, compiling and CUDA graphs
"""
