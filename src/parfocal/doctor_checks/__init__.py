"""What `parfocal doctor` tries on each device."""
