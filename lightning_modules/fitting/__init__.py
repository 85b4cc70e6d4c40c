"""Running a stage with Lightning's Trainer."""
