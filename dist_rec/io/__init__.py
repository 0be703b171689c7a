"""Files that we write and read back: storage, manifests, locks, tensors and resumable steps."""
