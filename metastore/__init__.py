"""The meta-store: SQL models and queries, stored files, backups and the shipped snapshot."""
