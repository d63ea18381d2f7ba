"""Speech into files and pipes, for `speak` and `eval`."""
