#!/usr/bin/env bash
# Trains and scores the default model on Flickr8k.
#
#     examples/flickr8k.sh [DATA_DIR [PREPROCESS_OPTION ...]]
#
# For a quick trial: examples/flickr8k.sh data/flickr8k --limit 100
set -euo pipefail

data=${1:-data/flickr8k}
options=("$data" "${@:2}")
# Fetch the data if it is missing, or if its download was interrupted.
if [[ ! -d $data ]] || compgen -G "$data/.*.download" >/dev/null; then
    options+=(--download)
fi

capcli preprocess flickr8k "${options[@]}"
capcli train flickr8k
capcli evaluate flickr8k --output flickr8k-results.json --report flickr8k-report.html
