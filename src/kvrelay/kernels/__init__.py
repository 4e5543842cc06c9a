"""Work on paged KV memory, each piece in a torch version and a CuPy version."""
