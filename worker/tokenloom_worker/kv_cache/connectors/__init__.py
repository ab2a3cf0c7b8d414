"""Where blocks go when they leave the device, and come back from."""
