"""One module for each page. Each lists its addresses in `ROUTES`, and is found by being here."""
