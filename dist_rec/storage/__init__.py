"""Files on disks and object stores: manifests, shards, and a model's versions."""
