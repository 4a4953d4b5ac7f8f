"""Where the target's answers are cached. A new layout takes a new folder."""

FOLDER = "training-v2"
RETIRED_FOLDERS = ("training-v1",)
