#!/usr/bin/env bash
# Rebuild the pages' score tables and plots from the files beside this one. `make results` runs it.
set -euo pipefail
cd "$(dirname "$0")/.."

report() {
  .venv/bin/python tools/report.py "results/$1" --out "runs/results/$1" "${@:2}"
}

.venv/bin/python results/tables.py
.venv/bin/python results/pictures.py

report medium --baseline TD3+BC --published BC TD3+BC IQL --order BC TD3+BC IQL \
  --name "bc precision=bfloat16" BC \
  --name "td3_bc precision=bfloat16" TD3+BC \
  --name "iql precision=bfloat16" IQL \
  --name sgc_td3_bc SGC \
  --name hybrid_iql_td3_bc Hybrid
report full --published TD3+BC IQL
report pen --baseline custom_adroit
report kitchen --baseline custom_adroit
report door --baseline iql
report maze2d --published BC IQL ReBRAC --name bc BC --name iql IQL --name rebrac ReBRAC
report maze2d-controls
report halfcheetah
report on-policy --baseline ppo_continuous
report classic
report pong
report sac
report flash-sac
report walker2d
report goals --baseline gcbc
report autobrac
report autobrac-ablation
report autobrac-small
report finetune \
  --name "iql_finetune dataset_share=0.5 offline_steps=50000 steps=100000" IQL \
  --name "cal_ql_finetune batch_size=32 offline_steps=10000 steps=55000" Cal-QL \
  --name "fql_finetune actor_layers=2 batch_size=64 critic_layers=2 dataset_share=0.5 offline_steps=20000 steps=70000" FQL \
  --name "rlpd batch_size=64 dataset_share=0.5 steps=50000" RLPD \
  --name "rlpd batch_size=64 dataset_share=0 steps=50000" "RLPD without the dataset"

cp runs/results/finetune/curves-1.png docs/images/finetune-curves.png
