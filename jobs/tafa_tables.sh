#!/bin/sh
# Tables 2 to 7 of the TAFA paper, one data set a call. Figure 4 also needs tafa_base_review.
data=${1:?give a data set, such as amazon_digital_music}; shift
exec ray job submit -- python -m dist_rec.compare "data=$data" vectors=glove.6B.300d \
    split_by=paper hide=train_positives \
    "models=[autorec,cdae,cml,vaecf,wrmf,tarmf,gate,tafa_base_review,tafa]" trials=60 "$@"
