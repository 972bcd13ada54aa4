"""One module for each thing that the server does. Each has a `register(server)`."""
