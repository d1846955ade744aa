"""A trained model: loading it, and measuring, diagnosing and calibrating it."""
