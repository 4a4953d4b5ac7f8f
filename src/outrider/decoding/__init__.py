"""The ideas of speculative decoding, with no I/O and no backend: trees, planning and sampling."""
