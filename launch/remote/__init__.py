"""A trial on a cloud's hosts, which share a store of files and no file system."""
