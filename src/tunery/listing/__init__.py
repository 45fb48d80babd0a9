"""Lists the files of a file parameter, on this machine or in cloud storage."""
