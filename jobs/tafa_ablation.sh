#!/bin/sh
# Figure 3 of the TAFA paper.
data=${1:?give a data set, such as amazon_digital_music}; shift
exec ray job submit -- python -m dist_rec.compare "data=$data" vectors=glove.6B.300d \
    split_by=paper hide=train_positives \
    "models=[tafa_base,tafa_base_nce,tafa_base_review,tafa_base_nce_review,tafa]" "$@"
