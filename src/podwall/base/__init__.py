"""What every other folder may use: exceptions, text for people, and small public formats."""
