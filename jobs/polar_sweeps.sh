#!/bin/sh
# POLAR's sensitivity analysis: alpha for POLAR-LOC, beta for POLAR-GLO. The two leaderboards are the result.
# With out=DIR, they go to DIR/polar_loc and DIR/polar_glo.
set -e
data=${1:?give an article folder}; shift
out=
for word; do
    case $word in out=*) out=${word%/} ;; esac
done
for model in polar_loc polar_glo; do
    ray job submit -- python -m dist_rec.tune "$model" "data=$data" scope=candidates refit=false \
        trials=null scheduler=none "$@" ${out:+"$out/$model"}
done
