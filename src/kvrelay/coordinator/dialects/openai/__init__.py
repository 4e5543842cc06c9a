"""What the dialects share, since their engines all answer in OpenAI's shapes."""
