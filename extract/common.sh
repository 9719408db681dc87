# Shared by the recipes. SMALL=1 shrinks a recipe to a few samples, one seed and one epoch, to see that it runs.
set -euo pipefail
out=${OUT:-runs}
seeds="0 1 2" limit=() epochs=()
if [[ -n ${SMALL:-} ]]; then
  seeds=0 limit=(--limit "${LIMIT:-48}") epochs=(--epochs 1 --batch-size 8)
fi
