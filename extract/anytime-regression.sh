#!/usr/bin/env bash
# Confidence sequences on the two synthetic regression sets. Usage: anytime-regression.sh [OUT]
set -euo pipefail
here=$(dirname "$0") out=${1:-runs}

for name in wiggle 3-clusters; do
  data=$out/$name-data
  python "$here/synthetic_regression.py" "$name" "$data" "${EPOCHS:-500}"
  for held_out in test wide; do
    run=$out/$name-$held_out
    layerlens extract "$here/synthetic_regression.py:Network" "$data/train.parquet" --test "$data/$held_out.parquet" \
      --weights "$data/weights.pt" --target y -o "$run"
    layerlens analyze "$run" --sequences 10
    layerlens figures "$run"
  done
done
