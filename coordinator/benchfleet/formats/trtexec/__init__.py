"""trtexec's files, a module to each, read as versions 7 to 11 write them and written as valid JSON."""
