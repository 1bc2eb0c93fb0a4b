"""The tables of a job file, with each key's type, default and meaning."""
