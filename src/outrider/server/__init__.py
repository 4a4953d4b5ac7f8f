"""OpenAI's API over one engine, with Prometheus metrics and a playground."""
