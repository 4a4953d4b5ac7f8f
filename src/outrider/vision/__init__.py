"""Images: a library encodes them, and the text model reads the result on its own runner."""
