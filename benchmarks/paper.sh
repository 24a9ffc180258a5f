#!/usr/bin/env bash
# The paper's experiments, at sizes that 2 cores can afford: paper.sh DATA OUT [PART...]. It resumes.
# The part imagenet needs the model that own_models.sh DATA OUT resnet18 leaves in OUT.
set -euo pipefail
data=$1 out=$2
shift 2
TIMEFORMAT='took %0R s, of which %0U s of processor time'

online() { quarterturn bench cifar10-resnet26 cifar10 --methods ttt-online --out "$out/online"; }
alignment() {
    quarterturn diagnose cifar10-resnet26 cifar10 --methods ttt,ttt-online --shifts all --severities 1,2,3,4,5 \
        --limit 200 --set views=4 --set rotation=expand --set ttt.steps=1 --set ttt.lr=0.01 --out "$out/alignment"
}
gradual() {
    quarterturn bench cifar10-resnet26 cifar10 --methods ttt-online --stream gradual --limit 2000 --set views=4 \
        --shifts gaussian_noise,shot_noise,impulse_noise --out "$out/gradual"
}
imagenet() {
    quarterturn bench "$out/resnet18.safetensors" "$data/photos/test" --methods ttt-online --shifts all,clean \
        --limit 200 --set views=4 --out "$out/imagenet"
}

# The whole epochs nearest to 10 minutes on one core.
trained() { # name, epochs, options for train
    [ -f "$out/$1.safetensors" ] ||
        time OMP_NUM_THREADS=1 quarterturn train cifar10 --set "epochs=$2" --out "$out/$1.safetensors" "${@:3}"
    quarterturn bench "$out/$1.safetensors" cifar10 --methods none --shifts all,clean --limit 2000 --out "$out/$1"
}
classifier() { trained classifier 9 --recipe classifier; }
joint() { trained joint 4; }
alp() { trained alp 1 --recipe alp; }
uda_noise() { trained uda_noise 3 --unlabelled cifar10 --unlabelled-shift gaussian_noise; }
uda_pixelate() { trained uda_pixelate 3 --unlabelled cifar10 --unlabelled-shift pixelate; }

[ $# -gt 0 ] || set -- online alignment gradual imagenet classifier joint alp uda_noise uda_pixelate
for part; do "$part"; done
