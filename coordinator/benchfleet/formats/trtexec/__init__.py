"""trtexec's flags and files. The files are read as versions 7 to 11 write them, and written as valid JSON."""
