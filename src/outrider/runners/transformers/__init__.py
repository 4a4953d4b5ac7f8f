"""Any causal model that `transformers` loads, on any device. Imported only when it is chosen."""
