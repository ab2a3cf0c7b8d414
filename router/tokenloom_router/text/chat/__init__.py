"""Messages, tools and images to a prompt, through a chat template or a built-in format."""
