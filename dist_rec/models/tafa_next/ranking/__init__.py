"""The network of `tafa_rank`, which `tafa_next` builds on."""
