#!/usr/bin/env bash
# Every timing in the docs, into results/. Give it the HDF5 file of hopper-medium, and an idle machine.
# With "warm" in place of the file, it only fills the compiler's cache, and writes nothing.
set -euo pipefail
dataset=$(realpath "${1:?give the HDF5 file of hopper-medium, or: warm}")
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
workloads=(iql td3_bc cql_continuous dt ppo ppo_discrete dqn td3 evaluation loading)

if [ "$1" = warm ]; then
  "$python" benchmarks/updates.py --seconds 0.1
  "$python" benchmarks/speed.py "${workloads[@]}" --rounds 1 --seconds 0
  exit
fi
"$python" benchmarks/updates.py > results/updates.csv
"$python" benchmarks/speed.py "${workloads[@]}" --seconds 0.5 > results/speed.txt
"$python" benchmarks/waits.py > results/waits.csv
"$python" benchmarks/time_to_score.py "$dataset" --limit "${LIMIT:-240}" > results/time-to-score.csv
