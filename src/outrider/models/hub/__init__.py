"""From a name to files on the disk, by way of the Hugging Face hub."""
