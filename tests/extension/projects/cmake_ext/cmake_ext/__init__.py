"""Its libraries are loaded with ctypes."""
