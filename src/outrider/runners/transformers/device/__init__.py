"""What runs in torch beside a target on a GPU: sampling, and the layers of learned drafters."""
