"""One module for each kind of Artifact."""
