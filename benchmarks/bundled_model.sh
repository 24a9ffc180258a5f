#!/usr/bin/env bash
# The bundled model's figures: bundled_model.sh OUT. About 35 minutes on 2 cores; it resumes.
set -euo pipefail
out=$1
bench() { quarterturn bench cifar10-resnet26 cifar10 --out "$out/$1" "${@:2}"; }

bench clean --methods none --shifts clean
bench online --methods ttt-online --shifts all,clean --limit 2000
bench standard --methods ttt --limit 200 --distinct
bench standard-clean --methods ttt --shifts clean --limit 400
bench online-float32 --methods ttt-online --shifts gaussian_noise --limit 2000 --precision float32
