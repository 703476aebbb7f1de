#!/usr/bin/env bash
# The best Flickr8k result of docs/advanced-training.md. Further arguments go to preprocess, as in --limit 50.
#
#     examples/flickr8k_best.sh DATA_DIR RESULTS.json [OPTION ...]
set -euo pipefail

data=${1:?Give the folder that holds Flickr8k.}
results=${2:?Give a .json file for the results.}

for encoder in siglip siglip2; do
    capcli preprocess flickr8k "$data" --name "$encoder" --encoder "hf:google/$encoder-base-patch16-224" --grid 7 "${@:3}"
done

capcli train siglip2 --name short --decoder transformer --feature-dropout 0 --epochs 7 --objective xe
capcli train siglip2 --name short-scst --from short --objective scst --epochs 6 --lr 3e-4
capcli train siglip2 --name long --decoder transformer --epochs 11 --objective xe
capcli train siglip2 --name long-scst --from long --objective scst --epochs 7 --lr 4e-4
capcli train siglip --name other --decoder transformer --objective xe
capcli train siglip --name other-scst --from other --objective scst --epochs 6 --lr 3e-4

capcli evaluate siglip2 --model short-scst --model long-scst --model other-scst --output "$results"
