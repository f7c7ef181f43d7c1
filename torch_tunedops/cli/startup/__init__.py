"""The folder that `tunedops run` puts on PYTHONPATH. Whatever is here can be imported by its bare name."""
