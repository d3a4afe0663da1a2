"""The facts behind the report and the page of one run, gathered from the audited log."""
