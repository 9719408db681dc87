#!/usr/bin/env bash
# A certified policy on ResNet-50, and its speed on the clock. Usage: certified-cifar.sh CIFAR10_FOLDER
source "$(dirname "$0")/common.sh"
data=$1 run=$out/certified goal=(--accuracy 0.85)
[[ -n ${SMALL:-} ]] && goal=(--budget 0.5)

layerlens extract resnet50.tv_in1k "$data" -o "$run" --probe strong "${limit[@]}"
layerlens plan "$run" "${goal[@]}"
layerlens bench "$run" "$data"
layerlens analyze "$run"
layerlens figures "$run"
