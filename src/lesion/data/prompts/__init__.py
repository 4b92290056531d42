"""From records to prompts: which column plays which role."""
