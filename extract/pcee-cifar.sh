#!/usr/bin/env bash
# The PCEE paper on CIFAR: three MSDNets and two ViTs, three seeds each. Its runs also give the anytime talk's figures.
# Usage: pcee-cifar.sh CIFAR_FOLDER     (once with CIFAR-10, once with CIFAR-100)
source "$(dirname "$0")/common.sh"
data=$1 home=$out/pcee-$(basename "$1") runs=()

for network in msdnet-small msdnet-medium msdnet-large vit-small vit-large; do
  for seed in $seeds; do
    run=$home/$network-seed$seed
    layerlens train "$network" "$data" -o "$run.safetensors" --recipe paper --seed "$seed" "${epochs[@]}" "${limit[@]}"
    layerlens extract "$run.safetensors" "$data" -o "$run" --seed "$seed" "${limit[@]}"
    runs+=("$run")
  done
done
layerlens analyze "${runs[@]}"
layerlens figures "${runs[@]}"
