"""What runs a model's pass: our core, `transformers`, or another engine."""
