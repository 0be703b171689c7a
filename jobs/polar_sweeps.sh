#!/bin/sh
# POLAR's sensitivity analysis: alpha for POLAR-LOC, beta for POLAR-GLO. The two leaderboards are the result.
set -e
data=${1:?give an article folder}; shift
for model in polar_loc polar_glo; do
    ray job submit -- python -m dist_rec.tune "$model" "data=$data" scope=candidates refit=false \
        trials=null scheduler=none "$@"
done
