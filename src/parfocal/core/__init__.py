"""What every layer shares: errors, seeding, files, and the contracts between task, executor and loop."""
