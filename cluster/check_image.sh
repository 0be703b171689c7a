#!/bin/sh
# The last step of the image's build, so that a broken environment fails there and not on a paid node.
# It needs no GPU and starts no Ray.
set -eu
DIST_REC_STORAGE=$(mktemp -d)
export DIST_REC_STORAGE
trap 'rm -rf "$DIST_REC_STORAGE"' EXIT
cd "$DIST_REC_STORAGE"

# What a cluster imports, and the run below does not.
python - <<'END'
import gensim.models
import implicit.cpu.als
import ot
import ray.autoscaler._private.aws.node_provider
import ray.autoscaler._private.gcp.node_provider
import ray.dashboard.modules.job.job_head
import ray.serve
import ray.train.torch
import ray.tune
import sentence_transformers
END

python -m dist_rec.train tafa data=demo epochs=1 device=cpu out=run
python -m dist_rec.export run=run k=5 device=cpu out=top.parquet
