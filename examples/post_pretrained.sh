#!/bin/sh
# Post what export_pretrained.py wrote: examples/post_pretrained.sh FOLDER [SERVER]
# Each whole reply is saved in FOLDER. Set TORCHKILN_API_KEY if the server has a key.
set -eu
cd "${1:?usage: post_pretrained.sh FOLDER [SERVER]}"
server=${2:-http://127.0.0.1:8000}

post() {
    name=$1
    shift
    curl --silent --show-error --fail-with-body "$server/v1/runs" --output "$name.json" \
        ${TORCHKILN_API_KEY:+--oauth2-bearer "$TORCHKILN_API_KEY"} -F "model=@$name.pt2" "$@" ||
        { cat "$name.json" >&2; exit 2; }
    python3 - "$name.json" <<'END'
import json, sys
run = json.load(open(sys.argv[1]))
print(f"{run['model']['name']}: {run['parity']['verdict']}, {run['timing']['speedup']:.2f} times eager's speed")
sys.exit(run["parity"]["verdict"] != "pass")
END
}

post resnet-50 -F 'options={"timing_budget_s": 2}'
post minilm -F inputs=@minilm-inputs.npz
