#!/bin/sh
# Figure 2 of the TAFA paper: only the fusion width varies. The leaderboard is the result.
data=${1:?give a data set, such as amazon_digital_music}; shift
exec ray job submit -- python -m dist_rec.tune tafa "data=$data" vectors=glove.6B.300d \
    split_by=paper hide=train_positives refit=false \
    model.encoder_dim=500 model.lstm_dim=64 model.l2=null trials=null scheduler=none "$@"
