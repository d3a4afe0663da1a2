"""What the report and the page of one run show, gathered from the audited log."""
