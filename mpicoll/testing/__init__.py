"""The pytest plugin. Only `plugin` is loaded until a test asks for ranks."""
