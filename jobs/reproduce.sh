#!/bin/sh
exec ray job submit -- python -m dist_rec.reproduce "$@"
