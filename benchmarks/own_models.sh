#!/usr/bin/env bash
# Attach, fine-tune and score other people's models: own_models.sh DATA OUT [PART...]
# DATA holds checkpoints/memo_resnet26_gn.pth, photos/{source,test} and imagenette/{train,val}.
set -euo pipefail
data=$1 out=$2
shift 2
TIMEFORMAT='took %0R s'

resnet26() {
    time quarterturn attach "$data/checkpoints/memo_resnet26_gn.pth" cifar10 --out "$out/resnet26.safetensors"
    quarterturn bench "$out/resnet26.safetensors" cifar10 --shifts all,clean --limit 2000 --set views=4 \
        --methods ttt-online --out "$out/resnet26"
}

photos() { # model, name, images, shifts, options for attach
    time quarterturn attach "$1" "$data/photos/source" --out "$out/$2.safetensors" "${@:5}"
    quarterturn bench "$out/$2.safetensors" "$data/photos/test" --limit "$3" --set views=4 --out "$out/$2" \
        --methods ttt-online --shifts "$4"
}
resnet18() { photos timm:resnet18.a1_in1k resnet18 500 clean,gaussian_noise,glass_blur,fog,contrast,pixelate; }
vit() { photos timm:vit_base_patch16_224.augreg2_in21k_ft_in1k vit 50 gaussian_noise --steps 20; }

imagenette() {
    time quarterturn train "$data/imagenette" --from "$out/resnet18.safetensors" --set epochs=1 \
        --out "$out/imagenette.safetensors"
    quarterturn bench "$out/imagenette.safetensors" "$data/imagenette" --methods none --shifts clean \
        --out "$out/imagenette"
    python "$(dirname "$0")/video.py" "$out/imagenette.safetensors" "$data/imagenette/val" "$out/imagenette.mp4"
}

[ $# -gt 0 ] || set -- resnet26 resnet18 vit imagenette
for part; do "$part"; done
