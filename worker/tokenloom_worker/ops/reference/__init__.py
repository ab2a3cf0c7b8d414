"""The ops in plain torch. They run on any device, and tuned ops are held to them."""
