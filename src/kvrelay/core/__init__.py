"""The nouns that every other package shares. No torch and no network."""
