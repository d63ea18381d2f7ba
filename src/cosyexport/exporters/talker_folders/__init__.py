"""The talker in the forms that other runtimes load."""
