#!/usr/bin/env bash
# The PCEE paper on ImageNet: MSDNets with three seeds each, and probes on its pretrained ViT.
# Usage: pcee-imagenet.sh IMAGENET_FOLDER     (with train and val; VIT replaces the pretrained model)
source "$(dirname "$0")/common.sh"
data=$1 home=$out/pcee-imagenet runs=()

for network in msdnet-small msdnet-medium msdnet-large; do
  for seed in $seeds; do
    run=$home/$network-seed$seed
    layerlens train "$network" "$data" -o "$run.safetensors" --image-size 224 --recipe paper --seed "$seed" "${epochs[@]}" "${limit[@]}"
    layerlens extract "$run.safetensors" "$data" -o "$run" --seed "$seed" "${limit[@]}"
    runs+=("$run")
  done
done
layerlens extract "${VIT:-vit_base_patch32_clip_224.laion2b_ft_in1k}" "$data" -o "$home/vit" "${limit[@]}"
layerlens analyze "${runs[@]}" "$home/vit"
layerlens figures "${runs[@]}" "$home/vit"
