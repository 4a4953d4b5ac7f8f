"""Reading the Markdown that models write, for both the playground and the terminal."""
