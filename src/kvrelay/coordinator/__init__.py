"""The coordinator: pairs a ctx with a gen for each request, and relays the answer."""
