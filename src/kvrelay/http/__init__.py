"""The HTTP server and client that workers and coordinators share."""
