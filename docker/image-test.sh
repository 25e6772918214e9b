#!/usr/bin/env bash
# Builds the image, starts it, posts a model and stops it: with Docker if an engine answers, else with buildah.
# BASE names the base image. Without it, buildah (as root) gets one from debootstrap, so it needs no registry.
# With EXTRAS=postgres,ray the model runs on a cluster of one node, inside the container.
set -euo pipefail
cd "$(dirname "$0")/.."

limit_mb=1500
readonly name="torchkiln-test-$$"
scratch=$(mktemp -d)
free_port() { python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'; }
port=$(free_port)
key=$(python3 -c 'import secrets; print(secrets.token_hex())')

serve='exec torchkiln serve'
if [[ ${EXTRAS:-} == *ray* ]]; then
    limit_mb=1750 head="127.0.0.1:$(free_port)"
    serve="export RAY_AUTH_TOKEN=$key
        torchkiln node --head $head > node.out & node=\$!
        until grep -q 'in the cluster' node.out; do kill -0 \$node || exit; sleep 1; done
        torchkiln serve --ray-address $head & server=\$!
        trap 'kill \$server' TERM
        wait \$server; wait \$server; status=\$?
        kill \$node && wait \$node && exit \$status"
fi

build_args=()
for variable in EXTRAS PIP_INDEX_URL PIP_EXTRA_INDEX_URL TORCH_INDEX; do
    if [[ -n ${!variable:-} ]]; then build_args+=(--build-arg "$variable=${!variable}"); fi
done

use_docker() {
    build() { docker build "${build_args[@]}" ${BASE:+--build-arg "BASE=$BASE"} --tag "$name" .; }
    inside() { docker run --rm "$name" "$@"; }
    size_mb() { echo $(($(docker run --rm --user 0 "$name" du -sxb / | cut -f1) / 1000000)); }
    start() { docker run --detach --name "$name" --env "TORCHKILN_API_KEY=$key" --publish "127.0.0.1:$port:8000" "$name" sh -c "$serve"; }
    healthy() { sleep 20 && [[ $(docker inspect --format '{{.State.Health.Status}}' "$name") == healthy ]]; }
    stop() { docker stop "$name" && [[ $(docker wait "$name") == 0 ]]; }
    clean() { docker rm --force --volumes "$name"; docker rmi "$name"; }
}

use_buildah() {
    export BUILDAH_ISOLATION=chroot
    own_buildah() { buildah --storage-driver vfs --root "$scratch/storage" --runroot "$scratch/run" "$@"; }
    # Paths that pip is given here are mounted while building.
    for variable in PIP_CERT PIP_FIND_LINKS; do
        if [[ -e ${!variable:-} ]]; then
            build_args+=(--volume "${!variable}:/mnt/$variable:ro" --build-arg "$variable=/mnt/$variable")
        fi
    done
    make_base() {
        debootstrap --variant=minbase bookworm "$scratch/base"
        rm -rf "$scratch"/base/var/cache/apt/archives/*.deb "$scratch"/base/var/lib/apt/lists/*
        own_buildah from --name base scratch
        own_buildah add base "$scratch/base" /
        own_buildah commit --rm base localhost/base:1
    }
    build() {
        if [[ -z ${BASE:-} ]]; then make_base; fi
        own_buildah bud --format docker "${build_args[@]}" --build-arg "BASE=${BASE:-localhost/base:1}" --tag "$name" .
        own_buildah from --pull-never --name "$name" "$name"
    }
    inside() { own_buildah run "$name" -- "$@"; }
    size_mb() { echo $(($(du -sxb "$(own_buildah mount "$name")" | cut -f1) / 1000000)); }
    # A chroot shares the host's network and process ids.
    start() {
        own_buildah config --env TORCHKILN_HOST=127.0.0.1 --env "TORCHKILN_PORT=$port" "$name"
        own_buildah run --env "TORCHKILN_API_KEY=$key" "$name" -- sh -c "echo \$\$; $serve" > "$scratch/out" &
        runner=$!
    }
    healthy() {
        mapfile -t check < <(own_buildah inspect --format '{{range .Docker.Config.Healthcheck.Test}}{{println .}}{{end}}' "$name")
        inside "${check[@]:1:3}"
    }
    stop() { kill -TERM "$(head -n 1 "$scratch/out")" && rm "$scratch/out" && wait "$runner"; }
    clean() { if [[ -f $scratch/out ]]; then stop; fi; }
}

fail() {
    echo "image-test: $*" >&2
    exit 1
}

if docker info > /dev/null 2>&1; then
    use_docker
elif command -v buildah > /dev/null; then
    use_buildah
else
    fail "it needs a Docker engine, or buildah and debootstrap"
fi
trap 'clean > /dev/null 2>&1 || true; rm -rf --one-file-system "$scratch"' EXIT

build
size=$(size_mb)
((size < limit_mb)) || fail "the image takes $size MB, over $limit_mb MB"
[[ $(inside id -u) != 0 ]] || fail "the image runs as root"
[[ -z $(inside sh -c 'command -v cc || command -v gcc || command -v clang || true') ]] || fail "the image has a compiler"

inside python -c '
import io, sys, torch
model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(288, 4))
archive = io.BytesIO()
torch.export.save(torch.export.export(model.eval(), (torch.randn(1, 3, 8, 8),)), archive)
sys.stdout.buffer.write(archive.getvalue())' > "$scratch/model.pt2"

start
url="http://127.0.0.1:$port"
health=$(curl --silent --fail --retry 180 --retry-delay 1 --retry-all-errors "$url/healthz") || fail "it did not start"
[[ $health == *'"missing":[]'* ]] || fail "workers are not confined: $health"
[[ $(curl --silent --output /dev/null --write-out '%{http_code}' "$url/v1/runs") == 401 ]] || fail "it needs no key"
reply=$(curl --silent --header "Authorization: Bearer $key" --form "model=@$scratch/model.pt2" "$url/v1/runs")
python3 -c 'import json, sys; sys.exit(json.load(sys.stdin)["parity"]["verdict"] != "pass")' <<< "$reply" \
    || fail "the model did not pass: $reply"
healthy || fail "its health check fails"
stop || fail "it did not stop cleanly on SIGTERM"
echo "image-test: passed. The image takes $size MB unpacked."
