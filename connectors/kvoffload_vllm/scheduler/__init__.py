"""The connector in the scheduler: it decides what the workers load and save."""
