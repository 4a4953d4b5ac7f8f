"""The same jobs and the same server, on Ray. Scheduling, retries and scaling are Ray's."""
