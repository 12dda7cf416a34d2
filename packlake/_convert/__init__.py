"""The dataset files of musubi-tuner and sd-scripts, as rows to ingest and a recipe."""
