"""What is run. One set of pydantic models serves the file, `--set`, Prefect's form and the reference."""
