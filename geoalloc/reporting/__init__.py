"""What a user reads: tables, figures, the page and the dashboard."""
