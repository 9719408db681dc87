#!/usr/bin/env bash
# Confidence sequences on the two synthetic regression sets.
here=$(dirname "$0")
source "$here/common.sh"
passes=500
[[ -n ${SMALL:-} ]] && passes=5

for name in wiggle 3-clusters; do
  data=$out/regression/$name-data
  python "$here/synthetic_regression.py" "$name" "$data" "$passes"
  for held_out in test wide; do
    run=$out/regression/$name-$held_out
    layerlens extract "$here/synthetic_regression.py:Network" "$data/train.parquet" --test "$data/$held_out.parquet" \
      --weights "$data/weights.pt" --target y -o "$run"
    layerlens analyze "$run" --sequences 10
    layerlens figures "$run"
  done
done
