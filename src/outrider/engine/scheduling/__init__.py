"""Who is in the next pass, and the thread that runs the passes."""
