"""The Python interface, and the local and HTTP backends that it shares with the command line."""
