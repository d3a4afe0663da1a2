"""What `show` and `why` say of one run. Each part starts from its audited `History`."""
