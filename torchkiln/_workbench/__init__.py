"""The workbench as a job: files in, a trace of steps and a report out."""
