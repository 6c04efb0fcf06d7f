"""The formats that the compiler writes and the loader reads."""
