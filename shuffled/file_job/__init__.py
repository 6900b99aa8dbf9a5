"""The job behind `shuffled shuffle`, which `run` leads from end to end."""
