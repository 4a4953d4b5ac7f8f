"""Reading files as people save them, and writing them whole."""
