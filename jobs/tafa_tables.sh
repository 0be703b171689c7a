#!/bin/sh
# Tables 2 to 7 of the TAFA paper, one data set a call, under the paper's protocol.
data=${1:?give a data set, such as amazon_digital_music}; shift
exec ray job submit -- python -m dist_rec.compare "data=$data" vectors=glove.6B.300d \
    split_by=paper hide=train_positives \
    "models=[autorec,cdae,cml,vaecf,wrmf,tarmf,gate,tafa]" trials=60 "$@"
