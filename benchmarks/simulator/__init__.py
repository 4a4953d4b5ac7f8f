"""The planner's benchmark: the real scheduler and step, on made-up machines and a made-up clock."""
