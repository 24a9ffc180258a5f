#!/usr/bin/env bash
# The figures for auto and auto-single: auto.sh DATA OUT [PART...]. It resumes.
# Run own_models.sh DATA OUT first: it leaves the attached models in OUT.
set -euo pipefail
data=$1 out=$2 here=$(dirname "$0")
shift 2
cifar() { quarterturn bench "$out/resnet26.safetensors" cifar10 --out "$out/$1" "${@:2}"; }
photos() { quarterturn bench "$out/$1.safetensors" "$data/photos/test" --out "$out/$2" "${@:3}"; }

full() { cifar full; }
single() { cifar single --methods auto-single --limit 400 --distinct; }
clean() { for order in shuffled sorted bursts; do cifar "clean-$order" --shifts clean --stream $order; done; }
orders() {
    for order in sorted bursts gradual mixed; do cifar "$order" --stream $order --limit 500; done
    cifar jpeg-sorted --stream sorted --shifts jpeg_compression
}
long() { cifar long --shifts all,clean --stream continual --limit 6250; }
table() {
    quarterturn attach "$data/checkpoints/liu_resnet26_bn.pth" cifar10 --out "$out/resnet26-bn.safetensors"
    for name in resnet26 resnet26-bn; do python "$here/all_methods.py" "$out/$name.safetensors" "$out/table-$name"; done
}
resnet18() {
    photos resnet18 resnet18-auto --limit 500
    photos resnet18 resnet18-clean --shifts clean
    photos resnet18 resnet18-peers --limit 500 --methods norm,tent,roid \
        --shifts gaussian_noise,glass_blur,fog,contrast,pixelate
}
vit() { photos vit vit-auto --limit 500 --methods auto,sar --shifts gaussian_noise,contrast,pixelate; }

[ $# -gt 0 ] || set -- full single clean orders long table resnet18 vit
for part; do "$part"; done
