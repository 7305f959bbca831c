"""Other libraries' interfaces, computed by ioattn."""
