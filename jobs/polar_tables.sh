#!/bin/sh
# POLAR's tables, with and without support sets, and its comparison of local and global weights.
data=${1:?give an article folder}; shift
exec ray job submit -- python -m dist_rec.compare "data=$data" scope=candidates \
    "models=[tfidf,doc2vec,wmd,mvlstm,duet,drmm,matchpyramid,polar_loc,polar_glo,polar]" "$@"
