"""From speech tokens to mel, with a cache of what has been solved."""
