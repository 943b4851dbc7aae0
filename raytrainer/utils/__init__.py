"""Small helpers with no knowledge of training: argument validation, devices and the host."""
