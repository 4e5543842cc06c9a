"""How workers and coordinators find each other."""
