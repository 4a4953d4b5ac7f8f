"""Work on files of prompts."""
