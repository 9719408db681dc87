#!/usr/bin/env bash
# The decision-timeline paper: five pretrained models, its probes, corruptions and gates.
# Usage: timeline-imagenet.sh IMAGENET_VALIDATION_FOLDER     (MODELS replaces the list of models)
source "$(dirname "$0")/common.sh"
data=$1 runs=()
resnets="resnet18.tv_in1k resnet50.tv_in1k resnet101.tv_in1k"

for model in ${MODELS:-$resnets vit_base_patch16_224.augreg2_in21k_ft_in1k convnext_tiny.fb_in1k}; do
  run=$out/timeline/${model%%.*} options=()
  [[ $model == resnet* ]] && options=(--taps paper --corrupt all:1,2)
  layerlens extract "$model" "$data" -o "$run" --probe paper "${options[@]}" "${limit[@]}"
  runs+=("$run")
  [[ $model == resnet* ]] || continue
  layerlens bench "$run" "$data" --policy stability
  layerlens bench "$run" "$data" --policy confidence --threshold 0.95
  layerlens bench "$run" "$data" --policy hybrid --threshold 0.95
done
layerlens analyze "${runs[@]}"
layerlens figures "${runs[@]}"
