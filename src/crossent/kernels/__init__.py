"""Back ends. Each has a `run` that evaluates a `core.tile.Task` on named inputs."""
