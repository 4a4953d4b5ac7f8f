"""From a request to what the scheduler runs: its tokens, its options and its grammar."""
