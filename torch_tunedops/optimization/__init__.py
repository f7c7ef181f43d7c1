"""`tt.optimize`: finds the models of a pipeline, and gives their modules faster ways to run."""
